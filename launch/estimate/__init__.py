"""`gradwire estimate`: a few steps are timed here, and the planner forecasts the run."""
