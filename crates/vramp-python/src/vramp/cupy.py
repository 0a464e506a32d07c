"""vramp as CuPy's allocator of device memory. It shares one cache and one limit with PyTorch."""

from vramp import _children, _library, _spill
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
    _library.check_settings()
    from vramp._cupy_pool import Pool

    if not isinstance(cupy.get_default_memory_pool(), Pool):
        cupy._default_memory_pool = Pool(cupy.get_default_memory_pool())
    cupy.cuda.set_allocator(cupy.get_default_memory_pool().malloc)
    _library.disable_nccl_graph_registration()
    _spill.name_lines_in_warning()
    _library.served.add("cupy")
    _children.pass_on("cupy")
