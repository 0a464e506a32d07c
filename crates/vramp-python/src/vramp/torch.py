"""vramp as PyTorch's allocator of device memory and pinned memory."""

import ctypes
import importlib
import threading

from vramp import (
    _children,
    _engines,
    _library,
    _memory_kind,
    _releases,
    _snapshots,
    _spill,
    _torch_regions,
)
from vramp._library import InstallError
from vramp._memory_kind import plain as plain_memory
from vramp._optimizers import set_state_cold as set_optimizer_state_cold

__all__ = ["install", "is_installed", "plain_memory", "set_optimizer_state_cold"]

_lock = threading.Lock()
_shim: ctypes.CDLL | None = None


def install() -> None:
    """Replaces PyTorch's allocators, here and in processes that `multiprocessing` starts.

    Call it before the first use of the GPU. A second call does nothing. It also sets
    `NCCL_GRAPH_REGISTER=0` in the environment, unless that variable is set.

    Raises:
        InstallError: nothing has changed, and PyTorch's own allocator works.
    """
    global _shim
    # Outside the lock, because under `python -m vramp` the import itself installs.
    try:
        importlib.import_module("torch")
    except ImportError as error:
        raise InstallError(f"PyTorch cannot be imported: {error}") from error
    with _lock:
        if _shim is None:
            _shim = _install()
            _library.served.add("torch")
            _children.pass_on("torch")
            _torch_regions.watch_sending()
            _memory_kind.keep_announced()
            _engines.adapt()
            _library.disable_nccl_graph_registration()
            if _spill.limit():
                _spill.name_lines_in_warning()
                _snapshots.add_our_keys()
                set_optimizer_state_cold(True)


def is_installed() -> bool:
    """Whether `install` has succeeded."""
    return _shim is not None


def _install() -> ctypes.CDLL:
    import torch

    _releases.check(torch.__version__)
    if torch.version.cuda is None:
        raise InstallError(f"PyTorch {torch.__version__} was not built for CUDA")
    if torch.cuda.is_initialized():
        raise InstallError(
            "CUDA has started already: install vramp before the first use of the GPU"
        )
    from vramp._shim import build

    _library.check_settings()
    path = build()
    try:
        shim = ctypes.CDLL(str(path))
    except OSError as error:
        raise InstallError(f"cannot load the shim; remove it to build it anew: {error}") from error
    shim.vramp_torch_install.restype = ctypes.c_char_p
    if failure := shim.vramp_torch_install():
        raise InstallError(failure.decode(errors="replace"))
    return shim
