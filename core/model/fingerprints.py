"""Telling whether two machines hold the same frozen tensor, each in a precision of its own.

A fingerprint folds the tensor into a few sums with random signs. That keeps distances: two fingerprints lie about as
far apart as their tensors do. So they are the same if rounding explains that distance.
"""

from __future__ import annotations

import functools
import hashlib
import math
from collections.abc import Iterable, Mapping
from typing import Annotated

import msgspec
import numpy as np
import torch
from msgspec import Meta
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from gradwire.core.model.layout import Entry, Layout
from gradwire.core.model.packed import quantisation_of
from gradwire.core.tensors.raw import dtype_name

_SUMS = 32  # they give a distance to within about 12%
_BLOCK = 1 << 18  # values; a CPU takes one at a time, which stays in its cache
_BLOCKS_ON_A_DEVICE = 16
_QUANTISED_ERROR = 0.25  # of the norm; twice what 4 bits lose, and unrelated tensors are 1.4 apart
_DECOMPOSED_ERROR = 0.01  # of the norm; each library's SVD is a little different, and its result is rounded anew
_ARITHMETIC_ERROR = 1e-5  # of the norm; machines differ in the last bits of what they compute
_UNDERFLOW_ERROR = 2.0**-24  # of each value, in fp16
_LARGEST = 1e30  # masks hold values near the end of fp32
_UNUSED = ".original_module."  # PEFT's own copy of a layer that it trains whole; often random


class Fingerprint(msgspec.Struct, frozen=True, array_like=True):
    form: Annotated[str, Meta(max_length=64)]  # in which it is held
    error: Annotated[float, Meta(ge=0, le=1)]  # that rounding may have left, as a share of the norm
    norm: Annotated[float, Meta(ge=0, le=1e300)]  # the sums of a constant tensor may cancel
    sums: Annotated[bytes, Meta(min_length=4 * _SUMS, max_length=4 * _SUMS)]


Fingerprints = dict[str, Fingerprint]  # by tensor


def is_compared(entry: Entry) -> bool:
    return entry.is_float and _UNUSED not in entry.name


def fingerprints_of(layout: Layout, entries: Iterable[Entry]) -> Fingerprints:
    """One tensor at a time, so a quantised base never takes more room than it does."""
    compared = list(filter(is_compared, entries))
    forms = map(quantisation_of, layout.tensors(compared))
    return {e.name: fingerprint_of(layout.values(e), form) for e, form in zip(compared, forms, strict=True)}


@torch.no_grad()
def fingerprint_of(values: Tensor, quantisation: str = "") -> Fingerprint:
    flat, blocks = values.reshape(-1), 1 if values.is_cpu else _BLOCKS_ON_A_DEVICE
    found = []
    for number, part in enumerate(flat.split(blocks * _BLOCK)):
        rows = functional.pad(part.float(), (0, -len(part) % _SUMS)).view(-1, _SUMS).nan_to_num_(0.0, 0.0, 0.0)
        bits = np.concatenate([_random_bits(number * blocks + each) for each in range(-(-len(part) // _BLOCK) or 1)])
        signs = torch.from_numpy(bits[: len(rows)]).to(rows).mul_(2).sub_(1)
        found.append(torch.cat([rows.norm(dim=1).norm()[None], rows.mul_(signs[:, None]).sum(0)]))
    parts = torch.stack(found).cpu().double().numpy()  # a GPU is waited for once
    return Fingerprint(
        quantisation or dtype_name(values.dtype),
        _QUANTISED_ERROR if quantisation else _rounding_in(flat[:_BLOCK]),
        math.hypot(*parts[:, 0].clip(max=_LARGEST)),
        np.nan_to_num(parts[:, 1:].sum(0)).clip(-_LARGEST, _LARGEST).astype("<f4").tobytes(),
    )


def as_decomposed(fingerprint: Fingerprint) -> Fingerprint:
    """For a tensor that each machine has worked out for itself."""
    return msgspec.structs.replace(fingerprint, error=max(fingerprint.error, _DECOMPOSED_ERROR))


def is_same(one: Fingerprint, other: Fingerprint, size: int) -> bool:
    ours, theirs = (np.frombuffer(each.sums, "<f4").astype(float) for each in (one, other))
    is_rounded_alike = one.error == other.error < _DECOMPOSED_ERROR
    share = _ARITHMETIC_ERROR + (0.0 if is_rounded_alike else one.error + other.error)
    underflow = _UNDERFLOW_ERROR * math.sqrt(size) * (one.form != other.form)
    distance = max(math.hypot(*(ours - theirs)), abs(one.norm - other.norm))
    return distance <= share * max(one.norm, other.norm, math.hypot(*ours), math.hypot(*theirs)) + underflow


def differing(
    entries: Iterable[Entry], ours: Mapping[str, Fingerprint], theirs: Mapping[str, Fingerprint]
) -> list[str]:
    """Of those that both have a fingerprint of."""
    known = (entry for entry in entries if entry.name in ours and entry.name in theirs)
    return [entry.name for entry in known if not is_same(ours[entry.name], theirs[entry.name], entry.size)]


def main_form(entries: Iterable[Entry], prints: Mapping[str, Fingerprint]) -> str:
    """A quantised form, if any tensor has one; or else that of the largest."""
    known = [(prints[entry.name], entry.size) for entry in entries if entry.name in prints]
    ranked = [(each.error == _QUANTISED_ERROR, size, each.form) for each, size in known]
    return max(ranked)[2] if ranked else ""


@functools.lru_cache(256)
def _random_bits(block: int) -> NDArray[np.uint8]:
    return np.unpackbits(np.frombuffer(hashlib.shake_128(b"%d" % block).digest(_BLOCK // _SUMS // 8), np.uint8))


def _rounding_in(values: Tensor) -> float:
    """By the narrowest type that holds them, since a tensor may have been widened after its rounding."""
    narrow = (each for each in (torch.bfloat16, torch.float16) if each.itemsize <= values.dtype.itemsize)
    exact = (each for each in narrow if torch.equal(values.to(each).to(values.dtype), values))
    return float(torch.finfo(next(exact, values.dtype)).eps)
