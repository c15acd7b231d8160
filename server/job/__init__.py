"""What a server can offer only if it has a job: served data, validation, audits and the job's code."""
