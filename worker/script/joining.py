"""A script's side of joining a run and of its end. It writes to the mirror, never to the model."""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Iterator

import torch

from gradwire.algorithms.scaling.optimizers import unknown_among
from gradwire.core.errors import GradwireError, RunFailedError, UsageError
from gradwire.core.model.base import Origin
from gradwire.core.optimizers.rates import is_adaptive
from gradwire.core.tensors.raw import Buffer, raw_bytes
from gradwire.protocol import limits, messages, obstacles
from gradwire.worker.hooks import LoopHooks
from gradwire.worker.script.final_weights import FinalWeights
from gradwire.worker.script.mirror import Mirror
from gradwire.worker.script.optimizers import Optimizers
from gradwire.worker.script.script_model import ScriptModel
from gradwire.worker.script.watching.sleep import SleepWatch
from gradwire.worker.sync.replica import Replica

_NEWS_AFTER_SLEEP_SECONDS = 60.0  # a server that is found gone by then went while this process slept
_REFUSED_SECONDS, _UNREACHABLE_SECONDS = 10.0, 300.0  # to wait for it then; the network may still be waking up
_NEXT_BLOCK = (
    "each `join` block is a run of its own, and the server of the last one has ended. "
    "Start `gradwire serve` again, with --stay to serve every block"
)
_ENDED = "its weights are in the run folder"

_finished_with: set[str] = set()  # servers, which may still be announcing their end when the next block opens
_blocks: Counter[str] = Counter()  # that this process has finished, by the server's address


class ScriptHooks(LoopHooks):
    has_data = keeps_unsent_steps = True

    def __init__(self, model: ScriptModel, optimizers: Optimizers, server: str) -> None:
        self._model, self._optimizers, self._server, self.device = model, optimizers, server, model.device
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
            return self._model.first_layout.pull_bytes(with_frozen=True)
        if self.offer is None or offer.layout != self.offer.layout:
            layout = self._model.own.layout_as_offered(offer)
            written = self.replica.layout.take_written() if self.replica else []
            for entry in (entry for entry in layout.entries if entry.name in written):
                layout.note_written(entry)
            self.mirror, shard = self._model.split(layout)
            self.other_precision = self._model.own.other_precision
            self.replica = Replica(shard, defers_buffers=True)
        self.offer, self.unscaled = offer, unknown_among(self._optimizers.known)
        self.final_weights = None  # a connection may have broken amid them
        return 0

    def first_model(self) -> tuple[messages.FirstModel, Iterator[Buffer]]:
        layout = self._model.first_layout
        name, seed = type(layout.model).__name__[: limits.MAX_NAME_LENGTH], torch.initial_seed() % 2**63
        first = messages.FirstModel(name, layout.entries, is_adaptive(self._optimizers.given), seed)
        return first, layout.bytes_in_turn([entry for entry in layout.entries if entry.is_held])

    def origin(self) -> Origin:
        return self._model.origin()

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
