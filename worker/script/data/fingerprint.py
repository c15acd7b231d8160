"""Digests that tell whether two copies hold the same data. None is of fewer than a few samples."""

from __future__ import annotations

import dataclasses
import hashlib
from collections.abc import Container, Iterable, Iterator, Mapping
from typing import Any

import numpy as np
from torch import Tensor

from gradwire.core import clock
from gradwire.core.tensors.raw import raw_bytes

_SECONDS = 1.0  # of reading, after the first digest
_MAX_DEPTH = 8
_PLAIN = (type(None), bool, int, float, complex, str, bytes)


def digests_of(items: Iterable[Any], key: str, first: int, leaving_out: Container[str] = ()) -> list[str]:
    """Of the `first` items, of twice as many, and so on, for as long as time allows. The last may be of them all.

    The key is the run's own, so that nobody can recognise a dataset from one run to the next.
    """
    running, began = hashlib.blake2b(key=key.encode()[:64], digest_size=12), clock.now()
    digests: list[str] = []
    for count, item in enumerate(items, 1):
        for place, content in _leaves(item):
            if place not in leaving_out:
                running.update(f"{place}:{len(content or b'')}".encode() + (content or b""))
        if count == first << len(digests):
            digests.append(running.hexdigest())
        if digests and clock.now() - began > _SECONDS:
            return digests
    return [*digests, running.hexdigest()]


def unsteady_parts(once: Iterable[Any], again: Iterable[Any]) -> set[str]:
    """The places in the items that differ from one reading to the next, or whose content cannot be seen."""
    places = set()
    for first, second in zip(once, again, strict=True):
        ones, others = dict(_leaves(first)), dict(_leaves(second))
        places |= {place for place in ones | others if ones.get(place) is None or ones[place] != others.get(place)}
    return places


def _leaves(item: Any, place: str = "", depth: int = 0) -> Iterator[tuple[str, bytes | None]]:
    if isinstance(item, Tensor):
        parts = item.unbind() if item.is_nested else [item.detach().to_dense()]
        yield place, b"".join(f"{tuple(part.shape)}".encode() + bytes(raw_bytes(part)) for part in parts)
    elif isinstance(item, _PLAIN) or (isinstance(item, list | tuple) and all(type(each) in _PLAIN for each in item)):
        yield place, repr(item).encode(errors="backslashreplace")
    elif hasattr(item, "__array_interface__") and not (array := np.asarray(item)).dtype.hasobject:  # images too
        yield place, f"{array.shape}".encode() + array.tobytes()
    elif depth < _MAX_DEPTH and (fields := _fields_of(item)) is not None:
        for name, value in fields:
            yield from _leaves(value, f"{place}/{name}", depth + 1)
    else:
        yield place, None


def _fields_of(item: Any) -> Iterable[tuple[Any, Any]] | None:
    if isinstance(item, Mapping):
        return sorted(item.items(), key=lambda pair: str(pair[0]))
    if isinstance(item, list | tuple | np.ndarray):
        return enumerate(item)
    if dataclasses.is_dataclass(item):
        return [(field.name, getattr(item, field.name)) for field in dataclasses.fields(item)]
    return sorted(vars(item).items()) if getattr(item, "__dict__", None) else None
