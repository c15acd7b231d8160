"""What glibc does with the memory of tensors that are freed. Other allocators are left alone."""

import ctypes
import functools
import platform

_MALLOC_OPTIONS = {-1: 2**30, -3: 2**25}  # M_TRIM_THRESHOLD, and M_MMAP_THRESHOLD at its highest


def keep_freed_memory() -> None:
    """glibc gives activations and gradients back to the system after each step, and page faults then take longer."""
    if glibc := _glibc():
        for option, size in _MALLOC_OPTIONS.items():
            glibc.mallopt(option, size)


def give_back_freed_memory() -> None:
    """A freed tensor of under 32 MB leaves a hole in the heap, which the next of its size is often too large for."""
    if glibc := _glibc():
        glibc.malloc_trim(0)


@functools.cache
def _glibc() -> ctypes.CDLL | None:
    return ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None
