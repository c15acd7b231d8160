"""Error feedback: what a codec drops from one payload goes out in later ones."""

from torch import Tensor

from gradwire.compression.codec import FLOAT_MAX, Codec, Shapes, checked_vector, finite_peak
from gradwire.compression.delta import chunk_size


class ErrorFeedback:
    """Keeps the residual of one stream of vectors, on their device."""

    def __init__(self) -> None:
        self._residual: Tensor | None = None

    def encode(self, codec: Codec, vector: Tensor, shapes: Shapes) -> bytes:
        """Encode `vector` plus the residual. NonFiniteError leaves the residual as it was."""
        if self._residual is None and codec.lossless:
            return codec.encode(vector, shapes)
        vector = checked_vector(vector, shapes)
        if self._residual is None:
            peak = finite_peak(vector)
            owed = vector.clone()
        else:
            owed = checked_vector(self._residual, shapes).to(vector.device)
            # Checked first, because adding in place cannot be undone and a copy would cost a model's memory.
            step = chunk_size(vector)
            peak = max(finite_peak(old + new) for old, new in zip(owed.split(step), vector.split(step), strict=True))
            owed += vector
        if codec.lossless:
            self._residual = None
            return codec.encode(owed, shapes)
        payload, sent = codec.encode_with_delta(owed, shapes)
        sent.add_to(owed, -1.0)
        if peak > FLOAT_MAX / 2:  # an overflow would fail every later call
            owed.clamp_(-FLOAT_MAX, FLOAT_MAX)
        self._residual = owed
        return payload

    def take(self) -> Tensor | None:
        """The residual, which it then forgets."""
        residual, self._residual = self._residual, None
        return residual
