"""A model that travels whole: the first one, and the final one. No message holds more than a few megabytes of it."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from gradwire.core.tensors.raw import Buffer
from gradwire.protocol import limits


def parts_of(tensors: Iterable[Buffer]) -> Iterator[memoryview]:
    """Each lies within one tensor."""
    for tensor in (memoryview(each) for each in tensors):
        for start in range(0, len(tensor), limits.PART_BYTES):
            yield tensor[start : start + limits.PART_BYTES]
