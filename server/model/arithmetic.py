"""Carries out the coordinator's requests on the global model, on a thread of its own."""

from __future__ import annotations

import threading
from collections import defaultdict
from collections.abc import Callable

from gradwire.algorithms.scaling.noise import NoiseMeter
from gradwire.algorithms.scaling.optimizers import Scaler
from gradwire.compression.delta import Floats
from gradwire.core import clock
from gradwire.core.errors import GradwireError, PeerError
from gradwire.core.job.user_code import user_code
from gradwire.core.model.transfer import on_gpu
from gradwire.core.plan import Plan
from gradwire.protocol.limits import INBOX_BYTES
from gradwire.server.model import requests
from gradwire.server.model.checking import AbsurdPushError, Checker, Contribution
from gradwire.server.model.directions import sketch_of
from gradwire.server.model.global_model import Gathered, GlobalModel
from gradwire.server.model.guard import Guard, HarmfulWorkerError

_MOST_SKETCHES = 4  # of a round; they stand for all its pushes, and each costs a pass


class Arithmetic:
    def __init__(self, model: GlobalModel, guard: Guard | None = None) -> None:
        self._model, self._guard = model, guard
        self._checker = Checker(model.layout, model.fragments, model.true.device)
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
                for held in self._guard.release(request.round) if self._guard else ():
                    self._gather(request.round, held, request.plan)
                gathered, knobs = self._rounds.pop(request.round, None), model.knobs  # none, if all were refused
                with user_code("the job's scheduler", GradwireError):
                    model.stepper.schedulers.advance_to(request.position)
                rate = request.rate_factor * model.stepper.rate if model.stepper.rate else None
                adapted = self._scaler.adaptation(request.scale, request.rate_factor)
                publication = model.step(gathered, request, adapted) if gathered else None
                noise = self._noise.note_round(self._sketches.pop(request.round, []))
                seconds, self._seconds = self._seconds + self._clock() - began, 0.0
                changed = model.side_effects.changed if model.side_effects else ()
                turned = None if knobs is model.knobs else model.knobs
                return requests.RoundClosed(publication, rate, seconds, changed, turned, noise)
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
                if self._guard:
                    self._guard.discard(request.round)
                return None

    def _clock(self) -> float:
        """It stands still during an audit, which the planner must not take for the cost of a round."""
        return clock.now() - (self._guard.audit_seconds if self._guard else 0.0)

    def _add(self, request: requests.AddPush) -> requests.PushAdded:
        if self._guard:
            for sender in request.left:
                self._guard.forget(sender)
        try:
            opened = self._checker.open(request)
            admitted = self._guard.admit(request, opened) if self._guard else opened
        except PeerError as error:
            return requests.PushAdded(
                str(error), isinstance(error, AbsurdPushError), isinstance(error, HarmfulWorkerError)
            )
        if admitted:
            self._gather(request.round, admitted, request.plan)
        sketches = self._sketches[request.round]
        if request.is_sampled and opened.weight and len(sketches) < _MOST_SKETCHES:
            sketches.append(sketch_of(opened.delta))
        return requests.PushAdded(doubt=self._guard.take_doubt() if self._guard else None)

    def _gather(self, round_id: int, contribution: Contribution, plan: Plan) -> None:
        self._rounds[round_id] = self._model.gather(self._rounds.get(round_id), contribution, plan)


class ModelThread:
    """The only thread that touches the global model while a run serves. `post` gets each result, or the first error."""

    def __init__(self, model: GlobalModel, post: Callable[[object], None], guard: Guard | None = None) -> None:
        self._arithmetic, self._post = Arithmetic(model, guard), post
        self._device = model.true.device
        self._thread = clock.executor(1, "model")
        self._room = threading.Condition()
        self._waiting_bytes = 0
        self._has_failed = False

    def request(self, request: requests.Request) -> None:
        """Waits while too many pushes do, which in turn makes the link hold back further uploads."""
        size = len(request.body) if isinstance(request, requests.AddPush) else 0
        with self._room:
            self._room.wait_for(lambda: not size or self._waiting_bytes < INBOX_BYTES)
            self._waiting_bytes += size
        self._thread.submit(self._run, lambda: self._arithmetic.answer(request), size)

    def call(self, task: Callable[[], object]) -> None:
        """Its result is posted in order with the answers, so it has seen just the rounds answered before it."""
        self._thread.submit(self._run, task, 0)

    def close(self) -> None:
        self._thread.shutdown()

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
