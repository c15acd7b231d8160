"""The records that the parts of the coordinator share."""
