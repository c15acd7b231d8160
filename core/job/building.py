"""Calling the job's model()."""

import copy
from collections.abc import Mapping

from torch import Tensor, nn

from gradwire.core.errors import UsageError
from gradwire.core.job.definition import Job
from gradwire.core.job.seeding import seed_everything
from gradwire.core.job.user_code import user_code


def build_model(job: Job, seed: int) -> nn.Module:
    seed_everything(seed)
    with user_code("the job's model()"):
        model = job.model()
    if not isinstance(model, nn.Module):
        raise UsageError(f"the job's model() returned a {type(model).__name__}, not a torch.nn.Module")
    return model


def build_another(job: Job, seed: int, first: nn.Module) -> nn.Module:
    """One that shares no parameter with `first`, also where model() hands out the same object each time."""
    model, taken = build_model(job, seed), set(map(id, first.parameters()))
    return copy_model(model) if taken & set(map(id, model.parameters())) else model


def copy_model(model: nn.Module, given: Mapping[int, Tensor] | None = None) -> nn.Module:
    """`given` are tensors that the copy is to have, by the id of the model's own.

    Torch cannot copy the computed weights that weight_norm and pruning leave on a module until its next forward.
    """
    held = (value for module in model.modules() for value in vars(module).values())
    computed = {id(t): t.detach().clone() for t in held if isinstance(t, Tensor) and not t.is_leaf}
    computed |= given or {}
    for parameter in (each for each in model.parameters() if id(each) not in computed):
        computed[id(parameter)] = copy.deepcopy(parameter)
        vars(computed[id(parameter)]).update(vars(parameter))  # the marks that optimizers look for, which torch drops
    with user_code("copying the model"):
        return copy.deepcopy(model, computed)
