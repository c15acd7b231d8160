"""Which batches and steps each worker has, and what becomes of those that fail or are lost."""
