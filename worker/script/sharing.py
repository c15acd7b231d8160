"""Between a script's model and the run: its edits go out, and updates and the final weights come in."""

from __future__ import annotations

from collections.abc import Collection

from gradwire.core.errors import UsageError
from gradwire.protocol.messages import Finished
from gradwire.worker.client import Client
from gradwire.worker.script.edits import Edits
from gradwire.worker.script.joining import ScriptHooks
from gradwire.worker.script.optimizers import Optimizers
from gradwire.worker.session import Proposal

_ROUNDS_TO_POSTPONE = 8  # loops that are kept level are closer than this
_UNSEEN = (
    "the model's weights changed inside the block, but no optimizer stepped them, so nothing was shared. The model "
    "keeps them. gradwire sees the step() of any torch optimizer, and of the objects given to join(): move the update "
    "into one of those"
)


class Sharing:
    """Each pause of the loop first looks at the model, then lets the client work, and ends with `land` or `hold`.

    Call all but `finish` inside `Optimizers.evaluating`.
    """

    def __init__(self, client: Client, hooks: ScriptHooks, optimizers: Optimizers) -> None:
        self._client, self._hooks, self._optimizers, self._edits = client, hooks, optimizers, Edits()
        self._has_final_weights = self._has_unseen = False
        self._steps = 0
        self._postponed: dict[int, int] = {}  # tensors that another loop has edited, and the step to which they wait

    def share_edits(self, steps: int) -> bool:
        """Whether there was one. The run's outcome of it then waits to land."""
        edit = self._find_edit(steps, is_final=False)
        self._steps, self._postponed = steps, {index: at for index, at in self._postponed.items() if at > steps}
        if edit:
            self._client.keep_up(lambda session: session.may_step and session.propose(edit))
            self._postpone_edits()
            self._postponed = {}
        return edit is not None

    def land(self, moved: Collection[int] | None = None) -> None:
        """Given the ids of the weights that a step has `moved`, only where no graph is open."""
        mirror, replica = self._hooks.mirror, self._hooks.replica
        if self._client.has_ended:
            self._take_final_weights()
        elif mirror and replica and (mirror.has_updates or replica.buffers.has_updates):
            indices = {index for index, each in enumerate(mirror.parameters) if moved is None or id(each) in moved}
            self._postpone_edits()
            held = mirror.in_open_graphs(indices) | self._postponed.keys()
            mirror.land(held)
            replica.merge_buffers(replica.layout.buffers_beside(held))

    def hold(self) -> None:
        """The loop goes on without the updates that have come."""
        if mirror := self._hooks.mirror:
            mirror.land(range(len(mirror.pieces)))

    def note_unseen(self) -> None:
        """Changes that came with batches and before any step. They become a part of the first, if there is one."""
        if (mirror := self._hooks.mirror) and not self._has_final_weights and (changed := mirror.changed()):
            self._has_unseen = True
            mirror.take(changed)

    def end_pass(self, steps: int) -> None:
        if self._has_unseen and not steps:
            raise UsageError(_UNSEEN)
        self.land()

    def finish(self, steps: int, how: Finished) -> None:
        """The model then holds the run's final weights, whatever the loop has done since the run's end."""
        with self._optimizers.evaluating():
            if not steps:
                self.note_unseen()
                self.end_pass(steps)
            edit = self._find_edit(steps, is_final=True)
            self._client.finish(edit, how)
        self._take_final_weights()

    def _postpone_edits(self) -> None:
        """Another's edit lands once this loop is past the same step, or it might make its own on top of that one."""
        if (replica := self._hooks.replica) and replica.edited:
            orders = self._client.session.orders if self._client.session else None
            latest = self._steps + _ROUNDS_TO_POSTPONE * (orders.plan.local_steps + 1 if orders else 0)
            self._postponed |= {index: min(step, latest) for index, step in replica.take_edited().items()}

    def _find_edit(self, steps: int, is_final: bool) -> Proposal | None:
        mirror, replica = self._hooks.mirror, self._hooks.replica
        if self._client.has_ended or not (mirror and replica):
            return None
        replica.shard.await_snapshots()
        has_all = not self._postponed and not replica.edited
        return self._edits.find(mirror, replica.layout, (replica.version or 0) if has_all else 0, steps, is_final)

    def _take_final_weights(self) -> None:
        if (mirror := self._hooks.mirror) and (final := self._hooks.final_weights) and final.is_whole:
            final.write_into_model()
            self._optimizers.settle_on(mirror.parameters)
            self._has_final_weights = True
