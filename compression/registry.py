"""Finds a codec by its name, or by the first byte of its payload."""

import difflib
from functools import lru_cache, partial

import torch

from gradwire.compression import codecs, shards
from gradwire.compression.codec import HEADER, Buffer, Codec, Reader, Shapes, total_size
from gradwire.compression.delta import Delta
from gradwire.core.discovery import subclasses_in
from gradwire.core.errors import PeerError, UsageError
from gradwire.core.tensors.transfer import CPU

CODECS: list[type[Codec]] = sorted(
    (kind for kind in subclasses_in(codecs, Codec) if hasattr(kind, "tag")), key=lambda kind: kind.tag
)
_BY_NAME = {codec.name: codec for codec in CODECS}
_BY_TAG = {codec.tag: codec for codec in CODECS}
_KNOWN = f"The codecs are {', '.join(_BY_NAME)}."


@lru_cache(maxsize=256)
def parse_codec(spec: str) -> Codec:
    """The codec that `spec` names, such as `int8` or `topk:0.03`, or UsageError."""
    name, colon, argument = spec.strip().lower().partition(":")
    if name not in _BY_NAME:
        close = difflib.get_close_matches(name, _BY_NAME, n=1)
        hint = f"; did you mean {close[0] + colon + argument!r}?" if close else "."
        raise UsageError(f"unknown codec {spec!r}{hint} {_KNOWN}")
    try:
        return _BY_NAME[name].from_argument(argument) if colon else _BY_NAME[name]()
    except ValueError as error:
        raise UsageError(f"bad codec {spec!r}: {error}. {_KNOWN}") from None


def decode(payload: Buffer, shapes: Shapes, device: torch.device = CPU, may_have_shards: bool = True) -> Delta:
    """The finite vector that a payload stands for, the same on every machine, or PeerError."""
    reader = Reader(payload)
    tag, size = reader.fields(HEADER)
    if tag not in _BY_TAG and not (tag == shards.TAG and may_have_shards):
        raise PeerError(f"the payload names an unknown codec (tag {tag})")
    if size != total_size(shapes):
        raise PeerError(f"the payload is for {size} weights, not {total_size(shapes)}")
    if tag == shards.TAG:
        delta = shards.read_shards(reader, size, partial(decode, device=device, may_have_shards=False))
    else:
        delta = _BY_TAG[tag].read(reader, shapes, device)
    reader.finish()
    return delta
