"""What `cupy.get_default_memory_pool()` returns under vramp. Importing it imports CuPy."""

import ctypes
import gc
import os
import sys
from collections.abc import Callable
from typing import Any

import cupy
from cupy.cuda import get_current_stream
from cupy.cuda.memory_hook import get_memory_hooks

from vramp import _cupy_figures, _cupy_hooks, _library
from vramp._cupy_refusals import Watcher

_LIMIT_VARIABLE = "CUPY_GPU_MEMORY_LIMIT"

# Hides an object from Python's cycle collector. It is still destroyed with its last reference.
_untrack = ctypes.PYFUNCTYPE(None, ctypes.py_object)(("PyObject_GC_UnTrack", ctypes.pythonapi))


class OutOfMemoryError(cupy.cuda.memory.OutOfMemoryError):  # type: ignore[misc]
    """CuPy's error, with vramp's message."""

    def __init__(self, size: int, message: str) -> None:
        super().__init__(size, 0)
        self.args = (message,)

    def __reduce__(self) -> Any:
        return MemoryError, self.args


def _report_ends_of_streams(end_stream: Callable[[int, int], int]) -> None:
    """Lets a later stream take over a deleted one's memory, as in CuPy's pool."""
    destroy = cupy.cuda.Stream.__del__

    def report_and_destroy(
        stream: Any, is_finalizing: Callable[[], bool] = sys.is_finalizing
    ) -> None:
        # The default streams have the handles up to 2, and are never destroyed.
        if stream.ptr > 2 and not is_finalizing():
            # After a failure that memory only stays idle until a trim.
            end_stream(stream.device_id, stream.ptr)
        destroy(stream)

    cupy.cuda.Stream.__del__ = report_and_destroy


def _make_free(delete: Callable[[int], int], stacks: dict[int, Any]) -> Callable[[int, int], None]:
    """What CuPy calls when the last reference to a block has gone."""
    # Bound here, because arrays are still freed after the modules' globals have gone.
    is_finalizing, memory_ids = sys.is_finalizing, _cupy_hooks.memory_ids

    def free(ptr: int, device: int) -> None:
        if stacks:
            stacks.pop(ptr, None)
        if not is_finalizing() and (hooks := get_memory_hooks()):
            _cupy_hooks.free(list(hooks.values()), delete, device, ptr)
            return
        if memory_ids:
            memory_ids.pop(ptr, None)
        delete(ptr)

    return free


class Pool(cupy.cuda.MemoryPool):  # type: ignore[misc]
    """Each method is for the current device, and covers PyTorch too.

    Those of the base class are `cpdef`, so calls from CuPy's compiled code reach these overrides.
    """

    def __init__(self, previous: Any) -> None:
        super().__init__()
        # CuPy's own pool. It keeps the arrays that it had, and each device's limit.
        self._previous, self._library = previous, _library.load()
        self._devices: set[int] = set()
        self._devices_with_limit_set: set[int] = set()
        self._watcher: Watcher | None = None
        self._stacks: dict[int, Any] = {}
        free = _make_free(self._library.vramp_delete, self._stacks)
        self._allocate = cupy.cuda.PythonFunctionAllocator(self._malloc, free).malloc
        self._library.vramp_end_stream.argtypes = [ctypes.c_int, ctypes.c_void_p]
        _report_ends_of_streams(self._library.vramp_end_stream)

    def malloc(self, size: int) -> Any:
        """A `MemoryPointer` to `size` bytes, for work on the current stream."""
        if hooks := get_memory_hooks():
            device = cupy.cuda.get_device_id()
            pointer = _cupy_hooks.allocate(list(hooks.values()), self._allocate, device, size)
        else:
            pointer = self._allocate(size)
        # If a view dies in a reference cycle, the collector clears this object's attributes before
        # destroying it. One of them is the function that frees the block, which would then leak.
        if gc.is_tracked(memory := pointer.mem):
            _untrack(memory)
        return pointer

    def free_all_blocks(self, stream: Any = None) -> None:
        """Returns the idle memory of every stream."""
        self._previous.free_all_blocks(stream)
        _library.check(self._library.vramp_trim(cupy.cuda.get_device_id()))

    def used_bytes(self) -> int:
        """In live blocks."""
        return _library.usage(cupy.cuda.get_device_id())[0]

    def total_bytes(self) -> int:
        """Reserved from the driver."""
        return _library.usage(cupy.cuda.get_device_id())[1]

    def free_bytes(self) -> int:
        """Reserved and not used. Blocks that sleep are used and not reserved, so they lower it."""
        used, total = _library.usage(cupy.cuda.get_device_id())
        return max(total - used, 0)

    def set_limit(self, size: int | None = None, fraction: float | None = None) -> None:
        """Takes the place of PyTorch's memory fraction. Zero lifts the limit."""
        # So that a wrong variable is reported as such, and not as a wrong argument.
        self.get_limit()
        # CuPy checks the arguments, and turns a fraction into bytes.
        self._previous.set_limit(size=size, fraction=fraction)
        self._apply_limit(cupy.cuda.get_device_id())

    def get_limit(self) -> int:
        """In bytes: what `set_limit` was given last, or else `CUPY_GPU_MEMORY_LIMIT`, or zero."""
        try:
            # CuPy's pool reads the variable when it is first used.
            return int(self._previous.get_limit())
        except (ValueError, OverflowError) as error:
            expected = "a number of bytes, or a percentage from 0% to 100%"
            found = os.environ.get(_LIMIT_VARIABLE)
            raise ValueError(f"{_LIMIT_VARIABLE} must be {expected}, not {found!r}") from error

    def n_free_blocks(self) -> int:
        """The idle blocks of every stream and pool."""
        return _cupy_figures.count_idle_blocks(cupy.cuda.get_device_id())

    def watch(self, watcher: Watcher) -> None:
        """Tells it of all later allocations and refusals. This is vramp's own, for `--report`."""
        self._watcher, watcher.stacks = watcher, self._stacks

    def _apply_limit(self, device: int) -> None:
        limit = ctypes.c_size_t(self.get_limit() or -1)
        _library.check(self._library.vramp_set_limit(device, limit))
        self._devices_with_limit_set.add(device)

    def _malloc(self, size: int, device: int) -> int:
        if device not in self._devices:
            self._open(device)
        library, stream = self._library, get_current_stream(device).ptr
        ptr: int | None = library.vramp_malloc(size, device, stream)
        if not ptr and library.vramp_last_status() == _library.OUT_OF_MEMORY:
            # As CuPy's own pool does: arrays in reference cycles may hold the memory.
            gc.collect()
            ptr = library.vramp_malloc(size, device, stream)
        if ptr:
            if self._watcher:
                self._watcher.note_allocation(ptr)
            return ptr
        message = f"vramp: {_library.last_error()}"
        if library.vramp_last_status() != _library.OUT_OF_MEMORY:
            raise RuntimeError(message)
        if self._watcher:
            self._watcher.note_refusal(device, size, stream, cupy.cuda.runtime.memGetInfo()[0])
        raise OutOfMemoryError(size, message)

    def _open(self, device: int) -> None:
        """Prepares the current device for its first allocation."""
        # Without a limit of CuPy's, PyTorch's memory fraction stays in force.
        if device not in self._devices_with_limit_set and self.get_limit():
            self._apply_limit(device)
        self._devices.add(device)
        # CuPy enables peer access when it sees fit, and that does not cover mapped pages.
        for other in self._devices - {device}:
            for owner, accessor in [(device, other), (other, device)]:
                if cupy.cuda.runtime.deviceCanAccessPeer(accessor, owner):
                    _library.check(self._library.vramp_allow_peer(owner, accessor))
