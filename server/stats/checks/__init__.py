"""Each file here has a `check`. It gets every event, once the aggregator has counted it, and yields findings."""
