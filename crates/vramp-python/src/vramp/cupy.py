"""vramp as CuPy's allocator of device memory. It shares one cache and one limit with PyTorch."""

import functools
import gc
import os
from typing import Any

from vramp import _children, _library
from vramp._library import InstallError

__all__ = ["install"]


def install() -> None:
    """Replaces CuPy's allocator, here and in processes that `multiprocessing` starts.

    Arrays that exist already stay in CuPy's own pool.

    Raises:
        InstallError: nothing has changed, and CuPy's own allocator works.
    """
    try:
        import cupy
    except ImportError as error:
        raise InstallError(f"CuPy cannot be imported: {error}") from error
    if cupy.cuda.runtime.is_hip:
        raise InstallError("this CuPy was not built for CUDA")
    if os.environ.get("CUPY_GPU_MEMORY_LIMIT"):
        advice = "set a limit in VRAMP_CONF in its place"
        raise InstallError(f"vramp does not support CUPY_GPU_MEMORY_LIMIT: {advice}")
    _library.configure()
    cupy.cuda.set_allocator(_allocator().malloc)
    _children.pass_on("cupy")


@functools.cache
def _allocator() -> Any:
    import cupy

    # Bound here, because arrays are still freed after the modules' globals have gone.
    library = _library.load()
    allocate, delete = library.vramp_malloc, library.vramp_delete

    class OutOfMemoryError(cupy.cuda.memory.OutOfMemoryError):  # type: ignore[misc]
        def __init__(self, size: int, message: str) -> None:
            super().__init__(size, 0)
            self.args = (message,)

        def __reduce__(self) -> Any:
            return MemoryError, self.args

    def malloc(size: int, device: int) -> int:
        stream = cupy.cuda.get_current_stream(device).ptr
        ptr: int | None = allocate(size, device, stream)
        if not ptr and library.vramp_last_status() == _library.OUT_OF_MEMORY:
            # As CuPy's own pool does: arrays in reference cycles may hold the memory.
            gc.collect()
            ptr = allocate(size, device, stream)
        if ptr:
            return ptr
        if library.vramp_last_status() == _library.OUT_OF_MEMORY:
            raise OutOfMemoryError(size, f"vramp: {_library.last_error()}")
        raise RuntimeError(f"vramp: {_library.last_error()}")

    return cupy.cuda.PythonFunctionAllocator(malloc, lambda ptr, _device: delete(ptr))
