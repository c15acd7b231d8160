"""One admission's traffic for a replica: when each fragment is pushed, and updates in their order."""

from __future__ import annotations

import math
import threading
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future

from gradwire.compression.codec import Codec
from gradwire.compression.registry import parse_codec
from gradwire.core import clock
from gradwire.core.errors import PeerError, UsageError
from gradwire.core.model.fragments import Fragment
from gradwire.core.tensors.spool import Chunk
from gradwire.protocol import messages
from gradwire.protocol.batches import encode_batch
from gradwire.worker.meter import Meter
from gradwire.worker.sync.replica import Replica, Unsent
from gradwire.worker.sync.shard import Decoded

_FINAL_CODECS = ("none", "fp16", "int8")
_MOST_DECODED = 8  # updates that wait for the loop
_FINAL_SHARE = 0.05  # of all that was pushed before

Send = Callable[[messages.Message, Sequence[Chunk]], None]


class Exchange:
    def __init__(
        self, replica: Replica, incarnation: str, codec: Codec | None, send: Send, meter: Meter, own_total: int
    ) -> None:
        self.orders: messages.Orders | None = None
        self.generation: int | None = None  # None while the worker waits to be restarted
        self.unpushed: list[int] = []  # batches that the next push names
        self.own_steps: list[int] = []  # the samples of each step since then that had no lease
        self._samples: list[int] = []  # of each of `unpushed` that the loop has filled by itself
        self.own_position = 0
        self._own_total = own_total  # such steps in all, of this loop
        self._level_at = 0  # `_own_total` at the last push that kept it level
        self._extra = b""
        self._replica, self._incarnation, self._own_codec = replica, incarnation, codec
        self._send, self._meter = send, meter
        self._push_id = 0
        self._base = 0  # the version on which the first unpushed gradient was computed
        self._turn = 0  # the fragment that is pushed next
        self._steps = 0  # since the last fragment's push
        self._steps_since = [0] * len(replica.fragments.parts)
        self._pushed_at: float | None = None
        self._decoding_places = threading.Semaphore(min(_MOST_DECODED, 2 * len(replica.fragments.parts)))
        self._waiting: deque[tuple[messages.Message, memoryview, Future[Decoded] | None]] = deque()

    # Steps and pushes

    def follow(self, orders: messages.Orders) -> None:
        self.orders = orders

    def restart(self, generation: int) -> None:
        self._replica.restart()
        self.generation = generation

    def note_batch(self, number: int | None, samples: int, is_filled: bool = False) -> None:
        """The next push names it. One of private data has no number."""
        if number is None:
            self.own_steps.append(samples)
            self._own_total += 1
        else:
            self.unpushed.append(number)
            self._samples += [samples] * is_filled

    def take_up(self, unsent: Unsent, own_steps: list[int]) -> None:
        """What an earlier admission could not send."""
        if unsent.layout is not self._replica.layout:  # frozen weights have thawed since
            return
        self._replica.take_up(unsent)
        self.own_steps = own_steps
        for _ in own_steps:
            self.count_step()

    def count_step(self) -> None:
        self._base = self._base if self._steps else self._replica.version or 0
        self._steps += 1
        self._steps_since = [steps + 1 for steps in self._steps_since]

    def is_due(self, is_asked: bool) -> bool:
        """Fragments take turns, spread evenly over the steps of a round. Level loops push them all at one step."""
        assert self.orders
        if (push_at := self._level_step) is not None:
            return self._own_total >= push_at and (self._level_at < push_at or self._turn > 0) and self.is_clear
        share = 1.0 if self._sends_gradients else (self._turn + 1) / len(self._steps_since)
        has_enough = self._steps >= max(1, math.ceil(share * self.orders.steps))
        return (has_enough or (is_asked and self.has_unpushed)) and self.is_clear

    @property
    def is_level(self) -> bool:
        """Past the step at which all push, it goes on only once it has pushed, and only for one more round."""
        orders, steps = self.orders, self._own_total
        if orders is None or orders.push_at is None or steps < orders.push_at:
            return True
        return self._level_at >= orders.push_at and not self._turn and steps < self._level_at + orders.steps

    @property
    def _level_step(self) -> int | None:
        return None if self.orders is None or self.orders.is_paused or self.unpushed else self.orders.push_at

    @property
    def is_clear(self) -> bool:
        """Whether enough of the next fragment's pushes have been answered."""
        overlaps = self.orders is not None and self.orders.plan.overlaps and self.orders.push_at is None
        return self._replica.pushes_in_flight(self._next_fragment) <= overlaps

    @property
    def is_too_far_ahead(self) -> bool:
        assert self.orders
        return not self.is_clear and self._steps_since[self._turn] >= self.orders.ahead

    def push_in_turn(self) -> None:
        self._level_at = self._level_at if self._level_step is None else self._own_total
        self._push_next()

    def _push_next(self) -> None:
        self._push(self._next_fragment, self._codec)
        self._steps_since[self._turn] = 0
        self._turn = 0 if self._sends_gradients else (self._turn + 1) % len(self._steps_since)
        self._steps = self._steps if self._turn else 0

    @property
    def has_unpushed(self) -> bool:
        return bool(self.unpushed or self.own_steps)

    def flush(self, free_bytes: int) -> None:
        """Push all that the server lacks, and return once that is queued on the link."""
        replica = self._replica
        if self.orders and self.generation is not None:
            if self.has_unpushed and (self._sends_gradients or not replica.has_remainder):
                self._push_next()
            if replica.has_remainder:
                codec = self._final_codec(free_bytes)
                for fragment in replica.fragments.parts if replica.has_own_steps else [replica.fragments.whole]:
                    self._push(fragment, codec, is_final=True)
            replica.check_pushes(wait=True)

    def drop_work(self) -> None:
        self.generation, self.unpushed, self.own_steps, self._pushed_at = None, [], [], None
        self._samples = []
        self._turn, self._steps, self._steps_since = 0, 0, [0] * len(self._steps_since)

    @property
    def _sends_gradients(self) -> bool:
        return self.orders is not None and self.orders.plan.payload == "gradient"

    @property
    def _next_fragment(self) -> Fragment:
        fragments = self._replica.fragments
        return fragments.whole if self._sends_gradients else fragments.parts[self._turn]

    @property
    def _codec(self) -> Codec:
        assert self.orders
        try:
            return self._own_codec or parse_codec(self.orders.plan.up)
        except UsageError as error:
            raise PeerError(str(error)[:200]) from None

    def _final_codec(self, free_bytes: int) -> Codec:
        """The finest that adds little to the run's traffic. What even `int8` leaves is under 1% of the remainder."""
        size = self._replica.layout.size
        usual = self._codec.bytes_per_weight() if self._codec.is_fine else 0.0
        allowed = max(usual, free_bytes / size, _FINAL_SHARE * self._meter.totals["compressed_bytes"] / size)
        codecs = [parse_codec(name) for name in _FINAL_CODECS]
        return next((codec for codec in codecs if codec.bytes_per_weight() <= allowed), codecs[-1])

    def _push(self, fragment: Fragment, codec: Codec, is_final: bool = False) -> None:
        self._push_id += 1
        base = self._base if self._sends_gradients and not is_final else self._replica.version or 0
        header = messages.Push(
            incarnation=self._incarnation,
            generation=self.generation or 0,
            id=self._push_id,
            base=base,
            batches=self.unpushed,
            fragment=fragment.index,
            is_final=is_final,
            own_batches=len(self.own_steps),
            own_samples=sum(self.own_steps),
            own_total=self._own_total,
            own_position=self.own_position,
            samples=self._samples,
            weight=0.0,  # the replica fills in these four
            untouched=[],
            payload_bytes=0,
            buffers=[],
        )
        totals = self._meter.totals
        if (state := self._replica.extra.read()) and (extra := encode_batch(state)) != self._extra:
            self._extra = extra
            self._send(messages.Extra(), (extra,))

        def send(push: messages.Push, body: tuple[Chunk, bytes, bytes], seconds: float) -> None:
            self._send(push, body)
            totals["encode_seconds"] += seconds
            totals["raw_bytes"] += 4 * fragment.size + len(body[1])
            totals["compressed_bytes"] += sum(map(len, body))

        self._replica.push(header, codec, send)
        self.unpushed, self.own_steps, self._pushed_at = [], [], self._pushed_at or clock.now()
        self._samples = []

    # Updates

    def prepare(self, message: messages.Message, body: memoryview, wake: Callable[[], None]) -> Future[Decoded] | None:
        """Start decoding an update, from any thread. Decoded values are ten times their payload, so only a few wait."""
        if not isinstance(message, messages.Update) or not self._decoding_places.acquire(blocking=False):
            return None
        if decoding := self._replica.start_decoding(message, body):
            decoding.add_done_callback(lambda _: wake())
        else:
            self._decoding_places.release()
        return decoding

    def queue(self, message: messages.Message, body: memoryview, decoding: Future[Decoded] | None) -> None:
        self._waiting.append((message, body, decoding))

    def next_message(self) -> tuple[messages.Message, memoryview] | None:
        """Commits the updates that are decoded, and hands over any other message once all before it are."""
        while self._waiting:
            message, body, decoding = self._waiting[0]
            if decoding and not decoding.done():
                break
            self._waiting.popleft()
            if decoding:
                self._decoding_places.release()
            if not isinstance(message, messages.Update):
                return message, body
            if message.base == self._replica.version:
                self._commit(message, body, decoding.result() if decoding else None)
        return None

    def _commit(self, update: messages.Update, body: memoryview, decoded: Decoded | None) -> None:
        with self._meter.timing("decode_seconds"):
            self._replica.commit(update, body, decoded)
        self._meter.totals["decode_seconds"] += decoded.seconds if decoded else 0.0
        if self._pushed_at and update.included:
            self._meter.totals["network_seconds"] += clock.now() - self._pushed_at
            self._pushed_at = None
