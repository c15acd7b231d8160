"""Getting the job's files from the server. Nothing here runs them."""

from __future__ import annotations

from gradwire.core.errors import GradwireError, PeerError, UsageError
from gradwire.core.job.bundle import MAX_BUNDLE_BYTES, MAX_BUNDLE_FILES, is_safe_path
from gradwire.core.settings.declared import Settings
from gradwire.core.text import printable
from gradwire.protocol import limits, messages
from gradwire.protocol.endpoint import Received
from gradwire.worker.connection import Connection

Fetched = tuple[messages.Code, dict[str, bytes]]


class Fetcher(Connection):
    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self._fetched: Fetched | None = None
        self._asked: int | None = None
        if self._token is None and not self._address.is_loopback():
            raise UsageError(
                "with no job, `work` runs the server's code, so it needs the --token that proves who that is"
            )

    def fetch(self) -> Fetched:
        """Waits for the server as a worker does."""
        with self.connected():
            while self._fetched is None:
                with self.distrusting():
                    self._wait()
        return self._fetched

    def _on_message(self, received: Received) -> None:
        match message := received.message:
            case messages.Offer(job=None, has_script=False):
                raise UsageError("that server has no job to send: it waits for scripts that call gradwire.join")
            case messages.Offer() if self._asked != received.peer:  # a second comes once the run has a model
                self._asked = received.peer
                self._link.raise_limit(received.peer, limits.payload_limit(MAX_BUNDLE_BYTES))
                self._link.send(received.peer, messages.WantCode())
            case messages.Code():
                self._fetched = (message, _files_of(message, received.body))
                self._link.drop(received.peer, "it has the code")
            case messages.End() if not self._settings.stay:
                raise GradwireError(f"the run has already {printable(message.status)}")


def _files_of(code: messages.Code, body: memoryview) -> dict[str, bytes]:
    if len(code.files) > MAX_BUNDLE_FILES or not sum(size for _, size in code.files) == len(body) <= MAX_BUNDLE_BYTES:
        raise PeerError("its files are past the limit, or not of the listed sizes")
    for name in (*(name for name, _ in code.files), *(entry.name for entry in code.data)):
        if not is_safe_path(name):
            raise GradwireError(f"the server sent a file named {printable(name)[:200]!r}, which is not allowed")
    files = {}
    for name, size in code.files:
        files[name], body = bytes(body[:size]), body[size:]
    if code.job not in files or "/" in code.job:
        raise PeerError("its files lack the job")
    return files
