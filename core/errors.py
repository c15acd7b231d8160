"""The errors gradwire raises on purpose. Each message names its cause."""


class GradwireError(Exception):
    """A run could not start or could not go on."""

    exit_code = 1


class UsageError(GradwireError):
    """A mistake in the command, the settings or the job."""

    exit_code = 2


class RunFailedError(GradwireError):
    """A worker's server has ended the run as failed."""


class PeerError(GradwireError):
    """The other side sent bytes that are malformed or past a limit."""
