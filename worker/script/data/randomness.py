"""Making copies of a script draw the same order of batches, or else different ones."""

from __future__ import annotations

import contextlib
import random
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from gradwire.core.job.seeding import derive_seed, seed_everything
from gradwire.worker.script.watching.hooks import replaced

_INNER = ("batch_sampler", "sampler")


@dataclass(frozen=True)
class Seeds:
    server: int  # its --seed
    first_script: int  # torch's seed in the script that began the run
    own_script: int

    def of_epoch(self, epoch: int) -> int:
        return derive_seed(self.server, self.first_script, "epoch", epoch)


class OwnRandom:
    """Inside, the global generators go on from where this left them. The script's own draws do not disturb that."""

    def __init__(self, seed: int) -> None:
        self._seed = seed
        self._state: tuple[Any, ...] | None = None

    def __enter__(self) -> None:
        self._outer = _global_state()
        seed_everything(self._seed) if self._state is None else _set_global_state(*self._state)

    def __exit__(self, *_: object) -> None:
        self._state = _global_state()
        _set_global_state(*self._outer)


@contextlib.contextmanager
def at_epoch(loader: Any, epoch: int, seeds: Seeds) -> Iterator[None]:
    """Inside, the loader's samplers draw what they draw for this epoch in every copy."""
    with contextlib.ExitStack() as stack:
        for part in (*_samplers_of(loader), getattr(loader, "dataset", None)):
            if callable(getattr(part, "set_epoch", None)):
                part.set_epoch(epoch)  # type: ignore[union-attr]
        for part in _samplers_of(loader):
            if getattr(part, "initial_seed", None) == seeds.own_script:  # Accelerate's, which seeds itself from that
                stack.enter_context(replaced(part, "initial_seed", seeds.first_script))
            stack.enter_context(_drawing_from(part, seeds.of_epoch(epoch)))
        yield


def reseed_copy(index: int, device: torch.device | None) -> None:
    """Copies of a seeded script would all draw the same batches."""
    if index:
        seed_everything(derive_seed(torch.initial_seed(), "loop", index), device)


class OwnShuffles(contextlib.ExitStack):
    """Copies of a seeded script would all shuffle alike. Until it is closed, their samplers draw by other seeds."""

    def __init__(self) -> None:
        super().__init__()
        self._seen: set[int] = set()

    def reseed(self, loader: Any, index: int) -> None:
        for part in _samplers_of(loader)[1:]:
            if id(part) not in self._seen and _takes_generator(part):
                self._seen.add(id(part))
                earlier = (part.generator or torch.default_generator).initial_seed()
                self.enter_context(_drawing_from(part, derive_seed(earlier, "shuffle", index, len(self._seen))))


def _samplers_of(loader: Any) -> list[Any]:
    """The loader itself comes first."""
    found = [loader]
    for each in found:
        for inner in (getattr(each, name, None) for name in _INNER):
            found += [inner] if inner is not None and all(inner is not known for known in found) else []
    return found


def _takes_generator(part: Any) -> bool:
    """In a class of the user's own, None may stand for another kind of generator."""
    generator = getattr(part, "__dict__", {}).get("generator", False)
    is_known = type(part).__module__.partition(".")[0] in ("torch", "transformers")
    return isinstance(generator, torch.Generator) or (generator is None and is_known)


def _drawing_from(part: Any, seed: int) -> contextlib.AbstractContextManager[None]:
    if not _takes_generator(part):
        return contextlib.nullcontext()
    device = part.generator.device if part.generator else "cpu"
    return replaced(part, "generator", torch.Generator(device).manual_seed(seed))


def _global_state() -> tuple[Any, ...]:
    return torch.get_rng_state(), random.getstate(), np.random.get_state()


def _set_global_state(of_torch: Any, of_python: Any, of_numpy: Any) -> None:
    torch.set_rng_state(of_torch)
    random.setstate(of_python)
    np.random.set_state(of_numpy)
