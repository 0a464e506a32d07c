"""Finding and loading the C library."""

import ctypes
import functools
import os
from collections.abc import Iterator
from contextlib import contextmanager
from multiprocessing import util
from pathlib import Path

OUT_OF_MEMORY = 1

# The frameworks that vramp has been installed in.
served: set[str] = set()

_PACKAGE = Path(__file__).parent
_NCCL_GRAPH_REGISTER = "NCCL_GRAPH_REGISTER"


class InstallError(RuntimeError):
    """vramp was not installed, and the framework's own allocator goes on working."""


class Stats(ctypes.Structure):
    """`vramp_stats` of `vramp.h`. A usage is seven counters of four fields, the present value first."""

    _fields_ = (
        *((usage, ctypes.c_uint64 * 4 * 7) for usage in ("all", "small", "large")),
        *((count, ctypes.c_uint64) for count in ("shortages", "refusals")),
        *((f"{it}_bytes", ctypes.c_uint64) for it in ("sleeping", "spilled", "peak_spilled")),
    )


class Block(ctypes.Structure):
    """`vramp_block`."""

    _fields_ = (
        ("ptr", ctypes.c_void_p),
        ("size", ctypes.c_size_t),
        ("capacity", ctypes.c_size_t),
        ("device", ctypes.c_int),
        ("stream", ctypes.c_void_p),
        ("pool", ctypes.c_uint64 * 2),
        ("spilled_size", ctypes.c_size_t),
    )


def library_path() -> Path:
    """The C library, `libvramp.so`. `VRAMP_LIBRARY` names another build of it."""
    return Path(os.environ.get("VRAMP_LIBRARY") or _PACKAGE / "lib" / "libvramp.so")


def include_dir() -> Path:
    """The folder of its header, `vramp.h`."""
    return _PACKAGE / "include"


@functools.cache
def load() -> ctypes.CDLL:
    """Loads it for the whole process, so that PyTorch and CuPy share its memory."""
    try:
        library = ctypes.CDLL(str(library_path()), mode=ctypes.RTLD_GLOBAL)
    except OSError as error:
        raise InstallError(f"cannot load vramp's library: {error}") from error
    # Loading sets this behind Python's back, but an install may yet be refused.
    if _NCCL_GRAPH_REGISTER not in os.environ:
        os.unsetenv(_NCCL_GRAPH_REGISTER)
    library.vramp_malloc.argtypes = [ctypes.c_size_t, ctypes.c_int, ctypes.c_void_p]
    library.vramp_malloc.restype = ctypes.c_void_p
    library.vramp_delete.argtypes = [ctypes.c_void_p]
    library.vramp_has_receivers.restype = ctypes.c_bool
    library.vramp_last_error.restype = ctypes.c_char_p
    util.register_after_fork(library, _flush_at_exit)
    return library


def _flush_at_exit(library: ctypes.CDLL) -> None:
    """A process that `multiprocessing` has forked runs no exit hooks but that module's own."""
    util.Finalize(None, library.vramp_flush_recording, exitpriority=-100)


def last_error() -> str:
    """The message of this thread's latest failed call."""
    return bytes(load().vramp_last_error()).decode(errors="replace")


def check_settings() -> None:
    """Raises if `VRAMP_CONF` is wrong."""
    if load().vramp_configure(b"") != 0:
        raise InstallError(last_error())


def disable_nccl_graph_registration() -> None:
    """Keeps NCCL from registering the buffers of captured collectives, unless the user has chosen.

    Each rank decides alone whether its buffer lies within one mapping, and under vramp they may
    disagree. A rank that says no skips an exchange in which the others then wait for ever.
    """
    os.environ.setdefault(_NCCL_GRAPH_REGISTER, "0")


def check(status: int) -> None:
    """Raises if a call has failed."""
    if status != 0:
        raise RuntimeError(f"vramp: {last_error()}")


@contextmanager
def outside_regions() -> Iterator[None]:
    """Makes this thread allocate in no region. It also serves as a decorator."""
    check(load().vramp_region_enter(None))
    try:
        yield
    finally:
        load().vramp_region_leave()


def find(ptr: int) -> Block | None:
    """The live block that `ptr` points into."""
    block = Block()
    size = ctypes.c_size_t(ctypes.sizeof(block))
    return None if load().vramp_find(ctypes.c_void_p(ptr), ctypes.byref(block), size) else block


def stats(device: int) -> Stats:
    """A device's statistics."""
    found = Stats()
    size = ctypes.c_size_t(ctypes.sizeof(found))
    check(load().vramp_get_stats(device, ctypes.byref(found), size))
    return found


def usage(device: int) -> tuple[int, int]:
    """The bytes allocated and reserved."""
    counters = stats(device).all
    return counters[2][0], counters[6][0]
