"""Loading chosen batches through the user's own DataLoader, with its workers, collation and pinning."""

from __future__ import annotations

import copy
from collections import deque
from collections.abc import Sequence
from typing import Any

from torch.utils.data import DataLoader


class _Requests(deque[Any]):
    """A sampler that runs dry for a moment, and then goes on."""

    def __iter__(self) -> Any:
        return self

    def __next__(self) -> Any:
        if not self:
            raise StopIteration
        return self.popleft()


class Prefetcher:
    def __init__(self, loader: DataLoader[Any]) -> None:
        self._requests, self._under_way, own = _Requests(), deque[Any](), copy.copy(loader)
        name = "sampler" if loader.batch_sampler is None else "batch_sampler"
        vars(own).update({name: self._requests, "_iterator": None, "in_order": True})
        self._iterator: Any = iter(own)
        self._room = loader.num_workers * (loader.prefetch_factor or 0)

    def load(self, wanted: Sequence[Any]) -> Any:
        """The batch of the first of these entries of the sampler. The loader's workers begin on the others."""
        while self._under_way and self._under_way[0] is not wanted[0]:  # another copy does that one after all
            self._take()
        for entry in wanted[len(self._under_way) : max(1, self._room)]:
            self._requests.append(entry)
            self._under_way.append(entry)
            if self._room:
                self._iterator._try_put_index()  # torch asks its sampler for more only when it hands a batch out
        return self._take()

    def _take(self) -> Any:
        self._under_way.popleft()
        return next(self._iterator)
