"""A script's side of joining a run and of its end. It writes to the mirror, never to the model."""

from __future__ import annotations

import time
from collections import Counter

import torch
from torch import nn

from gradwire.algorithms.planning import memory
from gradwire.algorithms.scaling.optimizers import unknown_among
from gradwire.core.errors import GradwireError, RunFailedError, UsageError
from gradwire.core.model.base import Origin, lay_out
from gradwire.core.model.layout import Layout
from gradwire.core.optimizers.rates import is_adaptive
from gradwire.core.tensors.devices import room_in_memory
from gradwire.core.tensors.raw import Buffer, raw_bytes
from gradwire.protocol import limits, messages, obstacles
from gradwire.worker.hooks import LoopHooks
from gradwire.worker.offers import OwnModel
from gradwire.worker.script.final_weights import FinalWeights
from gradwire.worker.script.mirror import Mirror
from gradwire.worker.script.optimizers import Optimizers
from gradwire.worker.script.watching.sleep import SleepWatch
from gradwire.worker.sync.replica import Replica

_NEWS_AFTER_SLEEP_SECONDS = 60.0  # a server that is found gone by then went while this process slept
_REFUSED_SECONDS, _UNREACHABLE_SECONDS = 10.0, 300.0  # to wait for it then; the network may still be waking up
_NEXT_BLOCK = (
    "each `join` block is a run of its own, and the server of the last one has ended. "
    "Start `gradwire serve` again, with --stay to serve every block"
)
_ENDED = "its weights are in the run folder"

_STILL_TO_COME = 3  # copies: the gradients and Adam's state

_finished_with: set[str] = set()  # servers, which may still be announcing their end when the next block opens
_blocks: Counter[str] = Counter()  # that this process has finished, by the server's address


class ScriptHooks(LoopHooks):
    has_data = keeps_unsent_steps = True

    def __init__(
        self, model: nn.Module, optimizers: Optimizers, server: str, stand_in: tuple[Layout, Origin] | None
    ) -> None:
        """A `stand_in` is in the run in the place of a sharded model."""
        self._layout, self._optimizers, self._server = stand_in[0] if stand_in else Layout(model), optimizers, server
        self.device = self._layout.tensors(self._layout.trained[:1])[0].device
        self._own, self._origin = OwnModel(self._layout.model), stand_in[1] if stand_in else None
        self._own.note_fingerprints(self._origin.fingerprints if self._origin else {})
        self.offer: messages.Offer | None = None
        self.mirror: Mirror | None = None
        self.final_weights: FinalWeights | None = None
        self.sleep, self._earlier_blocks = SleepWatch(), _blocks[server]
        self._lost_at: float | None = None

    def prepare(self, offer: messages.Offer) -> int:
        if offer.job:
            raise UsageError("that server runs a job: join it with `gradwire work`, or start it with no job")
        if offer.earlier_blocks > self._earlier_blocks:
            raise RunFailedError(f"the run of this block has ended without this copy; {_ENDED}")
        if self.offer and offer.run_id != self.offer.run_id:
            raise RunFailedError(
                "the server has come back with another run; unless this one has ended, start it with --resume"
            )
        if not offer.layout:
            if self._origin is None:
                self._layout, self._origin = lay_out(self._own.model)
                self._own.note_fingerprints(self._origin.fingerprints)
            return self._layout.pull_bytes(with_frozen=True)
        if self.offer is None or offer.layout != self.offer.layout:
            layout = self._own.layout_as_offered(offer)
            self.mirror = Mirror(layout, self._optimizers, _place_for_mirror(layout))
            self.other_precision = self._own.other_precision
            self.replica = Replica(self.mirror, defers_buffers=True)
        self.offer, self.unscaled = offer, unknown_among(self._optimizers.known)
        self.final_weights = None  # a connection may have broken amid them
        return 0

    def first_model(self) -> tuple[messages.FirstModel, list[Buffer]]:
        layout, name = self._layout, type(self._layout.model).__name__[: limits.MAX_NAME_LENGTH]
        tensors = layout.tensors(entry for entry in layout.entries if entry.is_held)
        first = messages.FirstModel(
            name,
            layout.entries,
            is_adaptive(self._optimizers.given),
            torch.initial_seed() % 2**63,
            self._origin or Origin(),
        )
        return first, [raw_bytes(tensor) for tensor in tensors]

    def last_digits(self) -> list[Buffer]:
        return [raw_bytes(digits) for digits in self.replica.last_digits()] if self.replica else []

    def on_restarted(self) -> None:
        self._lost_at = None

    def on_not_finite(self) -> None:
        """The optimizer's state is the user's, and would spoil the weights again after a restart."""
        raise GradwireError(
            "this loop's weights are no longer finite, so they were not shared; lower the learning rate"
        )

    def on_server_lost(self) -> None:
        self._lost_at = time.time()

    def explain_wait(self, obstacle: str, seconds: float) -> str:
        slept = self._lost_at is not None and self.sleep.woke_at > self._lost_at - _NEWS_AFTER_SLEEP_SECONDS
        is_refused = obstacle in (obstacles.REFUSED, obstacles.HANGS_UP)
        if slept and seconds > (_REFUSED_SECONDS if is_refused else _UNREACHABLE_SECONDS):
            raise RunFailedError(
                f"the server at {self._server} went away while this script was asleep, so the run has probably "
                f"ended; {_ENDED}"
            )
        return _NEXT_BLOCK if self._earlier_blocks and is_refused and not self.offer else obstacle

    def is_earlier_run(self, end: messages.End) -> bool:
        return self.offer is None and end.incarnation in _finished_with

    def on_final_part(self, part: memoryview) -> None:
        if self.replica:
            self.final_weights = self.final_weights or FinalWeights(self.replica.layout)
            self.final_weights.add(part)

    def on_end(self, end: messages.End) -> None:
        if not end.tensors or self.final_weights is None:
            raise RunFailedError(f"the run ended while this script was not in it; {_ENDED}")
        self.final_weights.close(end.tensors)
        _finished_with.add(end.incarnation)
        _blocks[self._server] += 1


def _place_for_mirror(layout: Layout) -> torch.device:
    """The model's device or, if that is short of memory, the host. Raises UsageError if neither has room."""
    device, needed = layout.tensors(layout.trained[:1])[0].device, memory.worker_bytes(layout.size, is_script=True)
    if device.type == "cuda":
        unused = torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device)
        if needed + _STILL_TO_COME * 4 * layout.size < (unused - torch.cuda.memory_allocated(device)) / 2:
            return device
    alone = 2 * sum(entry.nbytes for entry in layout.trained) * (device.type != "cuda")  # weights and gradients
    memory.check_fit("this worker", layout.size, needed + alone, room_in_memory())
    return torch.device("cpu") if device.type == "cuda" else device
