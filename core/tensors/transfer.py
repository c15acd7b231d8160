"""Moving small tensors between the host and a device, without stopping the device."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence

import torch
from torch import Tensor

CPU = torch.device("cpu")


def runs_ahead(device: torch.device) -> bool:
    """Whether the host only queues work for this device, so that reading a result leaves it idle."""
    return device.type == "cuda"


def on_gpu(device: torch.device) -> contextlib.AbstractContextManager[object]:
    """Each thread starts on GPU 0, where a plain "cuda" or pinned memory would open a context, which takes memory."""
    return torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext()


def current_stream(device: torch.device) -> object:
    """A key for caches: a tensor that is only used on the stream that made it needs no waiting and no record."""
    return torch.cuda.current_stream(device).cuda_stream if device.type == "cuda" else None


def to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """A copy from pageable memory would first wait for everything that the GPU has queued."""
    if device.type == "cuda" and tensor.is_cpu and tensor.layout == torch.strided:
        with on_gpu(device):
            return tensor.contiguous().pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def to_host(tensor: Tensor) -> Tensor:
    """Waits for this thread's stream alone."""
    return Readback(tensor).get()


def read_numbers(numbers: Sequence[float | Tensor]) -> Callable[[], list[float]]:
    """Starts one copy of those that are tensors, and gives the function that waits for them all."""
    tensors = [number.detach().reshape(()).float() for number in numbers if isinstance(number, Tensor)]
    readback = Readback(torch.stack(tensors))
    plain = [None if isinstance(number, Tensor) else number for number in numbers]

    def read() -> list[float]:
        arrived = iter(readback.get().tolist())
        return [next(arrived) if number is None else number for number in plain]

    return read


class Readback:
    """A tensor on its way to the host. It must not change until it is there."""

    def __init__(self, tensor: Tensor) -> None:
        self._tensor, self._arrival = tensor, None
        if tensor.is_cuda:
            with on_gpu(tensor.device):
                self._tensor = torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=True)
            self._tensor.copy_(tensor, non_blocking=True)
            stream = torch.cuda.current_stream(tensor.device)
            tensor.record_stream(stream)  # it may be another stream's, and be dropped before the copy is done
            self._arrival = stream.record_event()

    @property
    def has_arrived(self) -> bool:
        return self._arrival is None or bool(self._arrival.query())

    def get(self) -> Tensor:
        if self._arrival is not None:
            self._arrival.synchronize()
        return self._tensor.cpu()


class Moment:
    """A point in the work that this thread has queued on a GPU. On other devices it is nothing."""

    def __init__(self, device: torch.device) -> None:
        self.event = self.stream = None
        if device.type == "cuda":
            self.event, self.stream = torch.cuda.Event(enable_timing=True), torch.cuda.current_stream(device)
            self.event.record(self.stream)

    def seconds_until(self, later: Moment) -> float:
        """Waits until the GPU has passed both."""
        if self.event is None or later.event is None:
            return 0.0
        later.event.synchronize()
        return float(self.event.elapsed_time(later.event)) / 1000


class SideStream:
    """Lets a second thread use a GPU, and wait for its own results, while training goes on."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        # A script may train on any stream. The set is replaced whole, since two threads use it.
        self._training_streams = frozenset(
            [torch.cuda.default_stream(device), torch.cuda.current_stream(device)] if self._stream else []
        )

    @contextlib.contextmanager
    def after(self, moment: Moment | None = None) -> Iterator[None]:
        """What is queued inside has finished on leaving, so what it reads need only be held until then."""
        if self._stream is None:
            yield
            return
        # On leaving, `torch.cuda.stream` selects the GPU that the thread had before, and opens a context there.
        with on_gpu(self._device), torch.cuda.stream(self._stream):
            if moment and moment.event and moment.stream:
                self._training_streams |= {moment.stream}
                self._stream.wait_event(moment.event)
            try:
                yield
            finally:
                self._stream.synchronize()

    def hand_over(self, tensors: Iterable[Tensor]) -> None:
        """Or the allocator would reuse their memory here while the training stream has yet to read it."""
        for tensor in tensors:
            for stream in self._training_streams if tensor.is_cuda else ():
                tensor.record_stream(stream)
