"""The data of a script: its fingerprint, and the batches that fall to this copy."""
