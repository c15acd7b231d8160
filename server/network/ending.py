"""Telling the workers that the run has ended."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import msgspec

from gradwire.core import clock
from gradwire.core.tensors.raw import raw_bytes
from gradwire.core.tensors.spool import parts_of
from gradwire.protocol import messages
from gradwire.protocol.endpoint import Received, ServerEnd
from gradwire.server.network.peers import Peers
from gradwire.server.run.runtime import Runtime
from gradwire.server.run.setup import RunSetup

_PATIENCE_SECONDS = 3.0
_VALIDATING_SECONDS = 300.0  # model.pt is written only afterwards


@dataclass(frozen=True)
class StopRequest:
    skips_flush: bool = False


def announce_end(
    setup: RunSetup,
    link: ServerEnd,
    peers: Peers,
    runtime: Runtime,
    end: messages.End,
    take_events: Callable[[float], Iterator[object]],
) -> None:
    """It waits a little for their last figures. One that is still downloading, or validates the result, gets longer."""
    has_weights = not setup.job and end.status != "failed"
    names = _send_final_weights(setup, peers) if has_weights else []
    peers.tell_workers(msgspec.structs.replace(end, tensors=names))
    for peer in peers.open - peers.admitted.keys():
        link.send(peer, end)
    cursors = {peer: connection.worker.cursor for peer, connection in peers.admitted.items()}
    behind = {peer for peer, cursor in cursors.items() if cursor.pulling is not None or cursor.in_transit}
    began, confirmed = clock.now(), 0
    validated = runtime.reported.count if has_weights and end.status == "completed" else None

    def patience() -> float:
        if runtime.reported.count == validated and any(
            each.worker.loop.will_validate for each in peers.admitted.values()
        ):
            return _VALIDATING_SECONDS
        return _PATIENCE_SECONDS * (3 if behind & peers.open else 1)

    while peers.admitted and clock.now() - began < patience():
        arrived = sum(each.traffic.confirmed(messages.Lane.CONTROL) for each in peers.admitted.values())
        if has_weights and arrived != confirmed:
            began, confirmed = clock.now(), arrived
        for event in take_events(_PATIENCE_SECONDS):
            match event:
                case Received(message=messages.Knock()):
                    link.send(event.peer, end)
                case Received(message=messages.Goodbye()):
                    link.drop(event.peer, "the run has ended")
                case Received(message=messages.Validated() | messages.BestWeights()) if has_weights:
                    peers.hear(event, runtime)
                case StopRequest():
                    validated = None
    peers.record_traffic()


def _send_final_weights(setup: RunSetup, peers: Peers) -> list[str]:
    """For scripts, which go on with the very weights of model.pt."""
    model, layout = setup.model, setup.model.layout
    model.values(copy=False).write_into(layout, model.extra_state)
    values = [*layout.tensors(layout.trained), *model.buffers]
    for part in parts_of(map(raw_bytes, values)):
        peers.tell_workers(messages.FinalPart(), [part])
    return [entry.name for entry in (*layout.trained, *layout.buffers)]
