"""Spilling: with `VRAMP_CONF=spill:SIZE`, a request that the GPU cannot meet gets host memory."""

import atexit
import ctypes
import functools
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass

from vramp import _frames, _library, _torch_regions

_LineFinder = ctypes.CFUNCTYPE(None, ctypes.POINTER(ctypes.c_char), ctypes.c_size_t)


@dataclass(frozen=True)
class SpillStats:
    """A device's host pages, in use or not. They do not count as reserved."""

    spilled_bytes: int
    # Since the framework's peaks were last reset.
    peak_spilled_bytes: int
    # The setting `spill`.
    limit_bytes: int


@contextmanager
def cold(scratch: int = 0) -> Iterator[None]:
    """Marks what this thread allocates as seldom read, so that it spills before anything else does.

    It goes to the host as soon as the program's peak so far leaves no room for it. Without the setting
    `spill` the memory is placed as ever.

    Args:
        scratch: The bytes that the program will need beside what is live now, if it has not reached
            its peak yet.
    """
    if scratch < 0:
        raise ValueError(f"scratch is a number of bytes, and cannot be {scratch}")
    _library.check(_library.load().vramp_cold_enter(ctypes.c_size_t(min(scratch, sys.maxsize))))
    try:
        yield
    finally:
        _library.load().vramp_cold_leave()


@contextmanager
def no_spill() -> Iterator[None]:
    """Makes this thread run out of memory rather than spill, as a search for the largest batch needs.

    That covers the backward passes that it runs.
    """
    has_torch = "torch" in _library.served
    with _torch_regions.backward_on_this_thread() if has_torch else nullcontext():
        _library.check(_library.load().vramp_no_spill_enter())
        try:
            yield
        finally:
            _library.load().vramp_no_spill_leave()


def unspill(device: int | None = None, *, leave_cold: bool = False) -> int:
    """Moves spilled memory to the GPU as far as there is room, and returns how many bytes that was.

    Addresses and contents stay, so tensors and graphs go on working. It waits for the GPU and empties
    the cache. No other thread may use that GPU's tensors meanwhile.

    Args:
        device: By default the current one.
        leave_cold: Cold memory, such as an optimizer's state, stays on the host. Otherwise it moves last.
    """
    moved = ctypes.c_size_t()
    library, flag = _library.load(), ctypes.c_bool(leave_cold)
    _library.check(library.vramp_unspill(_ordinal(device), flag, ctypes.byref(moved)))
    return moved.value


def spill_stats(device: int | None = None) -> SpillStats:
    """The figures of a device, by default of the current one."""
    stats = _library.stats(_ordinal(device))
    return SpillStats(stats.spilled_bytes, stats.peak_spilled_bytes, limit())


def limit() -> int:
    """The setting `spill`."""
    size = ctypes.c_size_t()
    _library.check(_library.load().vramp_get_spill_limit(ctypes.byref(size)))
    return size.value


@functools.cache
def name_lines_in_warning() -> object:
    """Makes the warning about the first spill name the script's line. The cache keeps the callback alive."""

    def find(text: "ctypes._Pointer[ctypes.c_char]", size: int) -> None:
        line = os.fsencode(_frames.users_line(_frames.allocating_frame(sys._getframe())))
        ctypes.memmove(text, line[-(size - 1) :] + b"\0", min(len(line) + 1, size))

    finder = _LineFinder(find)
    _library.load().vramp_set_line_finder(finder)
    atexit.register(_library.load().vramp_set_line_finder, None)
    return finder


def _ordinal(device: int | None) -> int:
    if device is not None:
        return device
    torch = sys.modules["torch"] if "torch" in _library.served else None
    if torch and torch.cuda.is_initialized():
        return int(torch.cuda.current_device())
    return int(sys.modules["cupy"].cuda.runtime.getDevice()) if "cupy" in _library.served else 0
