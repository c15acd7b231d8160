"""What the run's owner decides: who may join, what they are sent, and what `gradwire control` asks."""

from __future__ import annotations

import functools
from collections.abc import Callable

from gradwire.core.errors import GradwireError, UsageError
from gradwire.core.job.bundle import Bundle
from gradwire.protocol.endpoint import ServerEnd
from gradwire.protocol.tokens import ServerKeys, Token
from gradwire.server.run.runtime import Runtime
from gradwire.server.run.setup import RunSetup
from gradwire.server.storage.guests import Guests
from gradwire.server.storage.mailbox import Mailbox, Reply, Request, reply


class Owner:
    def __init__(self, setup: RunSetup, link: ServerEnd, keys: ServerKeys | None, stop: Callable[[], None]) -> None:
        self._mailbox, self._guests = Mailbox(setup.folder.path), Guests(setup.folder.path)
        self._setup = setup
        self._link, self._keys, self._stop = link, keys, stop
        self.has_paused = False
        link.set_guests(self._guests.by_public_key())

    def is_revoked(self, guest: str | None) -> bool:
        return guest is not None and guest not in self._guests.by_public_key().values()

    def bundle_for(self, peer: int, for_others: Bundle | None) -> Bundle | None:
        """Only the user's secret shows that a peer is the owner: a run's token is meant to be handed on."""
        is_owner = self._keys and self._keys.is_own and self._link.guest_of(peer) is None
        return for_others.for_owner if for_others and is_owner else for_others

    def serve(self, runtime: Runtime | None) -> None:
        """`runtime` is None until the run has a model."""
        for request, path in self._mailbox.take():
            tell = functools.partial(reply, path)
            try:
                if answer := self._carry_out(request, runtime, tell):
                    tell(answer)
            except (GradwireError, OSError) as error:
                tell(Reply(str(error), getattr(error, "exit_code", 1)))
        if runtime:
            runtime.coordinator.pause(self.has_paused)

    def _carry_out(self, request: Request, runtime: Runtime | None, tell: Callable[[Reply], None]) -> Reply | None:
        match request.verb:
            case "pause" | "resume":
                self.has_paused = request.verb == "pause"
                return Reply("Paused. Workers finish their present batch, and wait." if self.has_paused else "Resumed.")
            case "stop":
                self._stop()
                return Reply("Stopping.")
            case "checkpoint" if runtime:
                runtime.saver.ask(
                    lambda done: tell(
                        Reply(f"Wrote {done}")
                        if isinstance(done, str)
                        else Reply(f"no checkpoint was written: {done}", 1)
                    )
                )
                return None
            case "checkpoint":
                raise GradwireError("the run has no model yet: no script has joined")
            case "invite":
                return self._invite(request.name)
            case "revoke":
                return self._revoke(request.name, runtime)
        raise UsageError(f"this server does not know {request.verb!r}")

    def _invite(self, name: str) -> Reply:
        if self._keys is None:
            raise UsageError("this run has no keys, so it cannot tell people apart: start it without --insecure")
        token = Token(self._keys.token.server_public, self._guests.invite(name))
        self._link.set_guests(self._guests.by_public_key())
        bundle = self._setup.bundle
        sent = (
            f"A guest with no copy of the job is sent {bundle.describe()}.\n" if bundle and not bundle.obstacle else ""
        )
        return Reply(
            f"{sent}{name} joins with:",
            address=str(self._link.address),
            token=token.text(),
            has_job=self._setup.job is not None or bool(sent),
        )

    def _revoke(self, name: str, runtime: Runtime | None) -> Reply:
        workers = [worker for worker in runtime.coordinator.workers.all if worker.guest == name] if runtime else []
        try:
            self._guests.revoke(name)
        finally:
            self._link.set_guests(self._guests.by_public_key())
            for worker in workers:
                runtime.coordinator.bar(worker, "the run's owner has revoked this invitation") if runtime else None
        return Reply(f"Revoked {name}: {len(workers)} worker(s) ended, and their batches go to others.")
