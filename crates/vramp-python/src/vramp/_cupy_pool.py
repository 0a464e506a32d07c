"""What `cupy.get_default_memory_pool()` returns under vramp. Importing it imports CuPy."""

import ctypes
import gc
import sys
from collections.abc import Callable
from typing import Any, NoReturn

import cupy

from vramp import _library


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


class Pool:
    """The methods of `cupy.cuda.MemoryPool`. Each is for the current device, and covers PyTorch too."""

    def __init__(self, previous: Any) -> None:
        self._previous, self._library = previous, _library.load()
        self._devices: set[int] = set()
        # Bound here, because arrays are still freed after the modules' globals have gone.
        delete = self._library.vramp_delete
        allocator = cupy.cuda.PythonFunctionAllocator(self._malloc, lambda ptr, _: delete(ptr))
        self.malloc = allocator.malloc
        self._library.vramp_end_stream.argtypes = [ctypes.c_int, ctypes.c_void_p]
        _report_ends_of_streams(self._library.vramp_end_stream)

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
        """Reserved and not used."""
        used, total = _library.usage(cupy.cuda.get_device_id())
        return total - used

    def set_limit(self, size: int | None = None, fraction: float | None = None) -> None:
        """Takes the place of PyTorch's memory fraction. Zero lifts the limit."""
        # CuPy checks the arguments, and turns a fraction into bytes.
        self._previous.set_limit(size=size, fraction=fraction)
        limit = ctypes.c_size_t(self.get_limit() or -1)
        _library.check(self._library.vramp_set_limit(cupy.cuda.get_device_id(), limit))

    def get_limit(self) -> int:
        """What `set_limit` was given last, in bytes."""
        return int(self._previous.get_limit())

    def n_free_blocks(self) -> NoReturn:
        """Is not supported."""
        raise NotImplementedError("vramp does not count free blocks")

    def _malloc(self, size: int, device: int) -> int:
        if device not in self._devices:
            self._open(device)
        library, stream = self._library, cupy.cuda.get_current_stream(device).ptr
        ptr: int | None = library.vramp_malloc(size, device, stream)
        if not ptr and library.vramp_last_status() == _library.OUT_OF_MEMORY:
            # As CuPy's own pool does: arrays in reference cycles may hold the memory.
            gc.collect()
            ptr = library.vramp_malloc(size, device, stream)
        if ptr:
            return ptr
        if library.vramp_last_status() == _library.OUT_OF_MEMORY:
            raise OutOfMemoryError(size, f"vramp: {_library.last_error()}")
        raise RuntimeError(f"vramp: {_library.last_error()}")

    def _open(self, device: int) -> None:
        """CuPy enables peer access when it sees fit, and that does not cover mapped pages."""
        self._devices.add(device)
        for other in self._devices - {device}:
            for owner, accessor in [(device, other), (other, device)]:
                if cupy.cuda.runtime.deviceCanAccessPeer(accessor, owner):
                    _library.check(self._library.vramp_allow_peer(owner, accessor))
