"""The loop that this process is to run: that of a whole worker, or of one of its ranks."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import nn

from gradwire.core.errors import UsageError
from gradwire.core.model.layout import Layout
from gradwire.core.model.packed import is_sharded
from gradwire.core.optimizers.building import check_holdings
from gradwire.core.settings.declared import Settings
from gradwire.worker.script.group.follower import Follower
from gradwire.worker.script.group.leader import Leader
from gradwire.worker.script.group.ranks import Ranks, is_trained_by_a_group, reshard
from gradwire.worker.script.group.sharded import Sharded
from gradwire.worker.script.group.weights import Replicated
from gradwire.worker.script.loop import Loop, LoopShape
from gradwire.worker.script.optimizers import Optimizers

AnyLoop = Loop | Follower


def start_loop(
    model: nn.Module, given: Sequence[Any], schedulers: Sequence[Any], settings: Settings, shape: LoopShape
) -> AnyLoop:
    reshard(model)
    check_holdings(given, model)
    optimizers = Optimizers(given)
    if not is_trained_by_a_group(model):
        return Loop(model, optimizers, schedulers, settings, shape)
    ranks = Ranks()
    if len(set(ranks.from_all(Layout(model).fingerprint))) > 1:
        raise UsageError("the ranks hold different parts of the model, as under pipelining: use DDP or FSDP2")
    weights = (Sharded if any(map(is_sharded, model.parameters())) else Replicated)(model, optimizers, ranks)
    if ranks.is_leader:
        return Leader(model, optimizers, schedulers, settings, shape, ranks, weights)
    return Follower(model, optimizers, schedulers, ranks, weights)
