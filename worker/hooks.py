"""What the client and its session ask of the loop that drives them."""

from __future__ import annotations

from collections.abc import Iterator

from gradwire.core.errors import PeerError
from gradwire.core.model.base import Origin
from gradwire.core.records import Figures
from gradwire.core.tensors.raw import Buffer
from gradwire.protocol import messages
from gradwire.worker.meter import memory_in_use
from gradwire.worker.sync.replica import Replica

_UNPROPOSED = "it asks for a model that this worker has not proposed"


class LoopHooks:
    """All are called on the loop's own thread, from inside a call that it has made. Only `prepare` is required."""

    replica: Replica | None = None
    has_data = False  # so a lease need only name its samples
    keeps_unsent_steps = False  # when the connection breaks
    other_precision = ""  # of its frozen weights, in words
    unscaled = ""  # its optimizers that the scaling rule does not know

    def prepare(self, offer: messages.Offer) -> int:
        """Set `replica` to one of the offered model. If the offer has none, return the bytes of the loop's own."""
        raise NotImplementedError

    def first_model(self) -> tuple[messages.FirstModel, Iterator[Buffer]]:
        raise PeerError(_UNPROPOSED)

    def origin(self) -> Origin:
        """Of the model that it has proposed. The first call may take seconds."""
        raise PeerError(_UNPROPOSED)

    def settle(self) -> None:
        """Account for the batch that is under way, before a flush."""

    def last_digits(self) -> list[Buffer]:
        """What its fp64 tensors have beyond the fp32 that a flush carries."""
        return []

    def make_report(self, figures: Figures, bursts: list[messages.Burst]) -> messages.Report:
        assert self.replica
        return messages.Report(figures, memory_in_use(self.replica.weights.parameters[0].device), bursts=bursts)

    def on_work_dropped(self) -> None:
        """Its leases and unpushed steps no longer count."""

    def on_restarted(self) -> None:
        """Its weights are the view again."""

    def on_not_finite(self) -> None:
        """Its weights were not finite. Unless this raises, it goes on from the view."""

    def on_server_lost(self) -> None: ...

    def explain_wait(self, obstacle: str, seconds: float) -> str:
        """Why there has been no server for so long. It may raise, to give up."""
        return obstacle

    def is_earlier_run(self, end: messages.End) -> bool:
        """Whether the server that has ended is one that this process is done with."""
        return False

    def on_final_part(self, part: memoryview) -> None:
        """Only a script is sent the final weights."""

    def on_end(self, end: messages.End) -> None:
        """Of a run that has not failed."""
