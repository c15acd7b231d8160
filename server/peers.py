"""Whoever is connected: what they ask before admission, and what the coordinator cannot do with a worker's messages."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence

import msgspec

from gradwire.core import clock, events
from gradwire.core.errors import PeerError, UsageError
from gradwire.core.job.bundle import Bundle
from gradwire.core.model.tensors import Buffer
from gradwire.core.records import Figures, Snapshot, Transfer
from gradwire.core.text import printable
from gradwire.protocol import limits, messages
from gradwire.protocol.batches import decode_batch, encode_batch
from gradwire.protocol.endpoint import Received, ServerEnd
from gradwire.server.connections import Connection
from gradwire.server.owner import Owner
from gradwire.server.preparation import Preparation
from gradwire.server.shipping import code_message
from gradwire.server.stage import Stage


class Peers:
    def __init__(
        self,
        prepared: Preparation,
        link: ServerEnd,
        owner: Owner,
        bundle: Bundle | None,
        record: Callable[[events.Event], None],
    ) -> None:
        self._prepared, self._link, self._owner, self._bundle, self._record = prepared, link, owner, bundle, record
        self.open: set[int] = set()
        self.admitted: dict[int, Connection] = {}
        self._with_later_view: dict[int, messages.Join] = {}  # while it is on its way
        self._answered: set[int] = set()  # a status or the code is sent once, against floods

    def note_closed(self, peer: int) -> None:
        self.open.discard(peer)
        self._answered.discard(peer)
        self._with_later_view.pop(peer, None)
        if connection := self.admitted.pop(peer, None):
            self._record(connection.network_event(Figures()))

    def hear_in_any_phase(self, event: Received, stage: Stage | None, snapshot: Snapshot) -> bool:
        """Whether it was a report or a call for the status, and so is dealt with."""
        if isinstance(event.message, messages.Report) and stage and event.peer in self.admitted:
            self._on_report(stage, self.admitted[event.peer], event.message, snapshot)
        elif isinstance(event.message, messages.Ask) and event.peer not in self._answered:
            self._answered.add(event.peer)
            self._link.send(event.peer, messages.Status(), [msgspec.msgpack.encode(snapshot)])
        else:
            return False
        return True

    def hear(self, event: Received, stage: Stage) -> None:
        try:
            if connection := self.admitted.get(event.peer):
                self._hear_worker(stage, connection, event.message, event.body)
            else:
                self._hear_stranger(stage, event.peer, event.message, event.body)
        except PeerError as error:
            self._link.drop(event.peer, str(error))

    def tell_workers(self, message: messages.Message, body: Sequence[Buffer] = ()) -> None:
        for peer in self.admitted:
            self._link.send(peer, message, body)

    def time_links(self) -> None:
        for peer, connection in self.admitted.items():
            connection.time_link()
            if self._link.is_transferring(peer):
                connection.worker.timing.note_activity(clock.now())

    def record_traffic(self) -> None:
        for connection in self.admitted.values():
            self._record(connection.network_event(Figures()))

    def transfers(self, stage: Stage) -> list[Transfer]:
        transfers = [pull for connection in self.admitted.values() if (pull := connection.pull_progress())]
        parts = len(self._prepared.global_model.fragments.parts) if stage.coordinator.plan.payload == "change" else 1
        for worker in stage.coordinator.lifecycle.awaited:
            if arriving := self._link.arriving(worker.peer, messages.Lane.MODEL):
                done, size = arriving
                what = f"{worker.name} sends its remainder"
                transfers.append(Transfer(what, worker.pushes.final * size + done, parts * size))
        return transfers

    def _hear_stranger(self, stage: Stage, peer: int, message: messages.Message, body: memoryview) -> None:
        if isinstance(message, messages.Knock):
            self._link.send(peer, stage.offer)
        elif isinstance(message, messages.WantCode) and peer not in self._answered:
            self._answered.add(peer)
            self._link.send(peer, *code_message(self._owner.bundle_for(peer, self._bundle)))
        elif isinstance(message, messages.Join):
            self._admit(stage, peer, message)
        elif isinstance(message, messages.LostView) and (request := self._with_later_view.pop(peer, None)):
            self._recover(stage, peer, request, message, body)
        elif not isinstance(message, messages.Propose):  # which the real offer has overtaken
            self._link.drop(peer, f"a {type(message).__name__} came before admission")

    def _admit(self, stage: Stage, peer: int, request: messages.Join) -> None:
        guest, model, coordinator = self._link.guest_of(peer), self._prepared.global_model, stage.coordinator
        if self._owner.is_revoked(guest):
            self._link.send(peer, messages.Refusal("the run's owner has revoked this invitation", is_final=True))
        elif self._has_later_view(stage, request):
            self._with_later_view[peer] = request
            self._link.raise_limit(peer, limits.payload_limit(2 * model.layout.pull_bytes()))
            self._link.send(peer, messages.WantView())
        elif (traffic := self._link.traffic(peer)) and (worker := coordinator.join(peer, request, clock.now(), guest)):
            self._link.raise_limit(peer, limits.payload_limit(2 * model.layout.pull_bytes(with_frozen=True)))
            self.admitted[peer] = Connection(worker, traffic)
            if model.extra or model.knobs:
                coordinator.outbox.send(peer, messages.Extra(model.knobs), [encode_batch(model.extra)])

    def _has_later_view(self, stage: Stage, request: messages.Join) -> bool:
        is_of_this_model = request.layout_fingerprint == self._prepared.layout.fingerprint
        done = request.script.done if request.script and is_of_this_model else 0
        return stage.coordinator.is_behind(request.version, done)

    def _recover(
        self, stage: Stage, peer: int, request: messages.Join, view: messages.LostView, body: memoryview
    ) -> None:
        if stage.coordinator.is_behind(view.version, view.bookmark.done):
            stage.recovered = (printable(request.name), view, body)
            stage.coordinator.lifecycle.abandon()
        else:  # another script was quicker
            raise PeerError("the server has its weights back")

    def _hear_worker(self, stage: Stage, connection: Connection, message: messages.Message, body: memoryview) -> None:
        prepared, coordinator, worker, now = self._prepared, stage.coordinator, connection.worker, clock.now()
        match message:
            case messages.Probed():
                connection.time_link()
                coordinator.note_probe(worker, message.seconds, connection.traffic.arrivals.last_probe[1], now)
                return
            case _ if coordinator.workers.by_peer.get(worker.peer) is not worker:
                return
            case messages.Extra():
                state = decode_batch(body)
                if not isinstance(state, dict) or not all(str(key).endswith("_extra_state") for key in state):
                    raise PeerError("its extra state is malformed")
                prepared.global_model.extra = state
            case messages.Changed():
                stage.note_changed(message, body)
            case messages.Flushed() if worker.script and len(body):
                prepared.global_model.note_digits(worker.id, body)
            case messages.WantBatches() if worker.script:
                self._share_dataset(stage, connection, message)
        coordinator.hear(worker.peer, message, body, now)

    def _share_dataset(self, stage: Stage, connection: Connection, wanted: messages.WantBatches) -> None:
        try:
            if self._prepared.share_dataset(wanted.length, wanted.batch_size, wanted.drop_last):
                stage.open_data()
                with contextlib.suppress(OSError):  # a full disk does not stop the training
                    self._prepared.folder.save_manifest()
        except UsageError as error:
            stage.coordinator.bar(connection.worker, str(error))

    def _on_report(self, stage: Stage, connection: Connection, report: messages.Report, run: Snapshot) -> None:
        connection.time_link(report.bursts)
        connection.worker.timing.note_load(report.busy_cores)
        if pushes := connection.new_pushes:
            seconds = report.figures.encode_seconds + report.figures.decode_seconds
            stage.coordinator.steering.note_worker_codecs(connection.worker, seconds, pushes)
        for event in connection.events_of(report, self._prepared.layout.trained):
            self._record(event)
        if figures := connection.run_figures(run, self._prepared.settings.report_every, clock.now()):
            self._link.send(connection.worker.peer, figures, lazily=True)
