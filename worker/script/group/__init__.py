"""The ranks of a script under DDP or FSDP2, as one worker. Rank 0 is in the run, and the others follow it."""
