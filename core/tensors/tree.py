"""Nested containers of tensors and plain values, taken apart into a typed skeleton and a list of tensors."""

from __future__ import annotations

import dataclasses
import functools
from collections import namedtuple
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Union

import msgspec
import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

MAX_DEPTH = 32


class _Node(msgspec.Struct, array_like=True):
    pass


class TensorAt(_Node, tag="t"):
    index: int
    is_array: bool = False


class Octets(_Node, tag="b"):
    value: bytes


class Items(_Node, tag="l"):
    items: list[Node]
    is_tuple: bool = False


class Fields(_Node, tag="d"):
    keys: list[Node]
    items: list[Node]
    tuple_name: str = ""


Node = Union[None, bool, int, float, str, TensorAt, Octets, Items, Fields]  # noqa: UP007 (msgspec resolves this one)


def flatten(tree: Any) -> tuple[Node, list[Tensor]]:
    """Raises TypeError for a value that only pickle could carry."""
    tensors: list[Tensor] = []
    return _flatten_into(tensors, tree, 0), tensors


def _flatten_into(tensors: list[Tensor], value: Any, depth: int) -> Node:
    """Not a closure: a recursive one is a cycle, which would hold the tensors until a full garbage collection."""
    if depth > MAX_DEPTH:
        raise TypeError(f"containers are nested more than {MAX_DEPTH} deep")
    if isinstance(value, np.generic):
        value = value.item()
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, bytes):
        return Octets(value)
    if isinstance(value, np.ndarray) and value.dtype.kind in "USO":
        return _flatten_into(tensors, value.tolist(), depth + 1)
    if isinstance(value, Tensor | np.ndarray):
        tensors.append(value.to_dense() if isinstance(value, Tensor) else _from_array(value))
        return TensorAt(len(tensors) - 1, isinstance(value, np.ndarray))
    if isinstance(value, Mapping):
        keys = [_flatten_into(tensors, key, depth + 1) for key in value]
        return Fields(keys, [_flatten_into(tensors, item, depth + 1) for item in value.values()])
    if not isinstance(value, list | tuple):
        raise TypeError(f"a {type(value).__name__} is not a tensor, array, number, string, list, tuple or dict")
    items = [_flatten_into(tensors, item, depth + 1) for item in value]
    if hasattr(value, "_fields"):
        return Fields(list(value._fields), items, type(value).__name__)
    return Items(items, isinstance(value, tuple))


def unflatten(node: Node, tensors: Sequence[Tensor], depth: int = 0) -> Any:
    """Raises ValueError, TypeError or IndexError for a skeleton that `flatten` did not make."""
    if depth > MAX_DEPTH:
        raise ValueError(f"containers are nested more than {MAX_DEPTH} deep")
    if isinstance(node, TensorAt):
        return tensors[node.index].numpy() if node.is_array else tensors[node.index]
    if isinstance(node, Octets):
        return node.value
    if not isinstance(node, Items | Fields):
        return node
    items = [unflatten(item, tensors, depth + 1) for item in node.items]
    if isinstance(node, Items):
        return tuple(items) if node.is_tuple else items
    keys = tuple(unflatten(key, tensors, depth + 1) for key in node.keys)
    if not node.tuple_name:
        return dict(zip(keys, items, strict=True))
    try:
        return _named_tuple(node.tuple_name, keys)(*items)
    except (AttributeError, AssertionError) as error:  # PackedSequence checks its fields so
        raise ValueError(f"the fields do not make a {node.tuple_name}") from error


def arrays_in(tree: Any, depth: int = 0) -> Iterator[Tensor | np.ndarray[Any, Any]]:
    """As they are, where `flatten` would copy some."""
    if isinstance(tree, Tensor | np.ndarray):
        yield tree
    elif isinstance(tree, Mapping | list | tuple) and depth < MAX_DEPTH:
        for item in tree.values() if isinstance(tree, Mapping) else tree:
            yield from arrays_in(item, depth + 1)


def first_length(batch: Any) -> int:
    """That of the first array, or list of texts, in a batch of any structure. 0 if it has none."""
    if shape := getattr(batch, "shape", None):
        return int(shape[0])
    if isinstance(batch, list | tuple) and batch and all(isinstance(part, str) for part in batch):
        return len(batch)
    batch = vars(batch) if dataclasses.is_dataclass(batch) and hasattr(batch, "__dict__") else batch
    parts = batch.values() if isinstance(batch, Mapping) else batch if isinstance(batch, list | tuple) else ()
    return next(filter(None, map(first_length, parts)), 0)


def map_tensors(tree: Any, function: Callable[[Tensor], Any]) -> Any:
    return map_leaves(tree, lambda leaf: function(leaf) if isinstance(leaf, Tensor) else leaf)


def map_leaves(tree: Any, function: Callable[[Any], Any], is_leaf: Callable[[Any], bool] = lambda _: False) -> Any:
    if is_leaf(tree) or not isinstance(tree, Mapping | list | tuple):
        return function(tree)
    if isinstance(tree, Mapping):
        return {key: map_leaves(value, function, is_leaf) for key, value in tree.items()}
    items = [map_leaves(item, function, is_leaf) for item in tree]
    return type(tree)(*items) if hasattr(tree, "_fields") else type(tree)(items)


def _from_array(array: np.ndarray[Any, Any]) -> Tensor:
    """A copy in native byte order, since the array may be a read-only map of a file from anywhere."""
    return torch.from_numpy(np.array(array, dtype=array.dtype.newbyteorder("=")))


@functools.lru_cache(maxsize=64)
def _named_tuple(name: str, fields: tuple[str, ...]) -> Any:
    """A stand-in with the same fields, since no class crosses the network."""
    return PackedSequence if (name, fields) == ("PackedSequence", PackedSequence._fields) else namedtuple(name, fields)
