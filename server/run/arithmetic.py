"""Carries out the coordinator's requests on the global model, on a thread of its own."""

from __future__ import annotations

import threading
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace

from gradwire.algorithms.scaling.noise import NoiseMeter
from gradwire.algorithms.scaling.optimizers import Scaler
from gradwire.compression.delta import Floats
from gradwire.core import clock
from gradwire.core.errors import GradwireError, PeerError
from gradwire.core.job.user_code import user_code
from gradwire.core.plan import Plan
from gradwire.core.tensors.spool import bytes_in
from gradwire.core.tensors.transfer import on_gpu
from gradwire.protocol.limits import inbox_bytes
from gradwire.server.guard.directions import sketch_of
from gradwire.server.guard.guard import Guard
from gradwire.server.model import requests
from gradwire.server.model.decoding import Contribution, decode_push
from gradwire.server.model.global_model import Gathered, GlobalModel

_MOST_SKETCHES = 4  # of a round; they stand for all its pushes, and each costs a pass

_OPEN_SHARE = 1 / 32  # of a large model's bytes, for rounds that wait


class Arithmetic:
    def __init__(self, model: GlobalModel, guard: Guard) -> None:
        self._model, self._guard = model, guard
        self._rounds: dict[int, Gathered] = {}
        self._scaler, self._noise = Scaler(), NoiseMeter()
        self._sketches: dict[int, list[Floats]] = defaultdict(list)  # by round
        self._seconds = 0.0

    def answer(self, request: requests.Request) -> requests.Answer | None:
        model, began = self._model, self._clock()
        match request:
            case requests.AddPush():
                added = self._add(request)
                self._seconds += self._clock() - began
                return added
            case requests.CloseRound():
                return self._close(request, began)
            case requests.Publish():
                return model.publish(model.fragments.whole, request.codec)
            case requests.ApplyEdit():
                try:
                    return requests.EditApplied(model.apply_edit(request))
                except PeerError as error:
                    return requests.EditApplied(None, str(error))
            case requests.CopyView():
                return model.copy_view()
            case requests.DiscardRound():
                self._rounds.pop(request.round, None)
                self._sketches.pop(request.round, None)
                self._guard.discard(request.round)
                return None

    def _clock(self) -> float:
        """It stands still during an audit, which the planner must not take for the cost of a round."""
        return clock.now() - self._guard.audit_seconds

    def _add(self, request: requests.AddPush) -> requests.PushAdded:
        for sender in request.left:
            self._guard.forget(sender)
        try:
            opened = decode_push(request, self._model.layout, self._model.fragments, self._model.true.device)
        except PeerError as error:
            return requests.PushAdded(str(error))
        answer, admitted = self._guard.admit(request, opened)
        if answer.refusal:
            return answer
        if admitted:
            self._gather(request.round, admitted, request.plan)
        sketches = self._sketches[request.round]
        if request.is_sampled and opened.weight and len(sketches) < _MOST_SKETCHES:
            sketches.append(sketch_of(opened.delta))
        return answer

    def _close(self, request: requests.CloseRound, began: float) -> requests.RoundClosed:
        model, stepper, attributes = self._model, self._model.stepper, self._model.attributes
        for held in self._guard.release(request.round):
            self._gather(request.round, held, request.plan)
        self._park_other_rounds(request.round)
        gathered = self._rounds.pop(request.round, None)  # none, if all were refused
        if stepper:
            with user_code("the job's scheduler", GradwireError):
                stepper.schedulers.advance_to(request.position)
        rate = request.rate_factor * stepper.rate if stepper and stepper.rate else None
        adapted = self._scaler.adaptation(request.scale, request.rate_factor)
        publication = model.step(gathered, request, adapted) if gathered else None
        noise = self._noise.note_round(self._sketches.pop(request.round, []))
        seconds, self._seconds = self._seconds + self._clock() - began, 0.0
        changed = model.side_effects.changed if model.side_effects else ()
        newly_set = None if attributes is model.attributes else model.attributes
        return requests.RoundClosed(publication, rate, seconds, changed, newly_set, noise)

    def _gather(self, round_id: int, contribution: Contribution, plan: Plan) -> None:
        self._park_other_rounds(round_id)
        self._rounds[round_id] = self._model.gather(self._rounds.get(round_id), contribution, plan)

    def _park_other_rounds(self, round_id: int) -> None:
        """Every fragment has a round open while one worker lags, and their dense sums are a copy of the model."""
        others = [gathered for number, gathered in self._rounds.items() if number != round_id and self._model.is_large]
        room = _OPEN_SHARE * self._model.true.nbytes
        for gathered in others:  # the oldest will close first
            if gathered.nbytes > room:
                gathered.park(self._model.new_spool())
            room -= gathered.nbytes


class ModelThread:
    """The only thread that touches the global model while a run serves. `post` gets each result, or the first error."""

    def __init__(self, model: GlobalModel, guard: Guard, post: Callable[[object], None]) -> None:
        self._arithmetic, self._post = Arithmetic(model, guard), post
        self._device, self._new_spool, self._spool = model.true.device, model.new_spool, model.new_spool()
        self._thread = clock.executor(1, "model")
        self._room = threading.Condition()
        self._waiting_bytes = 0
        self._has_failed = False
        self._most_waiting = inbox_bytes(model.layout.size)
        self._deferred: list[tuple[Callable[[], object], int]] | None = None

    def request(self, request: requests.Request) -> None:
        """Waits while too many pushes do, which in turn makes the link hold back further uploads."""
        size = len(request.body) if isinstance(request, requests.AddPush) else 0
        with self._room:
            self._room.wait_for(
                lambda: not size or self._deferred is not None or self._waiting_bytes < self._most_waiting
            )
            self._waiting_bytes += size
        if isinstance(request, requests.AddPush) and self._deferred is not None:  # nothing holds these back
            bare, body = replace(request, body=memoryview(b"")), self._spool.put(request.body)
            self._submit(lambda: self._arithmetic.answer(replace(bare, body=memoryview(bytes_in(body)))), size)
        else:
            self._submit(lambda: self._arithmetic.answer(request), size)

    def call(self, task: Callable[[], object]) -> None:
        """Its result is posted in order with the answers, so it has seen just the rounds answered before it."""
        self._submit(task, 0)

    def hold(self) -> None:
        """Whatever is asked from now on waits for `resume`, and a push does so on disk."""
        self._deferred = []

    def resume(self, first: Callable[[], object] | None = None) -> None:
        deferred, self._deferred, self._spool = self._deferred or [], None, self._new_spool()
        for task, size in [(first, 0), *deferred] if first else deferred:
            self._submit(task, size)

    def close(self) -> None:
        self.resume()
        self._thread.shutdown()

    def _submit(self, task: Callable[[], object], size: int) -> None:
        if self._deferred is None:
            self._thread.submit(self._run, task, size)
        else:
            self._deferred.append((task, size))

    def _run(self, task: Callable[[], object], size: int) -> None:
        try:
            with on_gpu(self._device):
                if not self._has_failed and (result := task()) is not None:
                    self._post(result)
        except Exception as error:
            self._has_failed = True
            self._post(error)
        with self._room:
            self._waiting_bytes -= size
            self._room.notify()
