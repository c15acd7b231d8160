"""Jobs, settings, errors, records and the tensor layout."""
