"""The calls of the package torch_memory_saver, served by vramp's regions.

SGLang and slime import that package, which under vramp is given these methods. A program that does not
have it can write `from vramp.memory_saver import torch_memory_saver`.
"""

import ctypes
import os
import tempfile
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from types import ModuleType
from typing import Any

from vramp import _library, _regions
from vramp._imports import after_import

__all__ = ["TorchMemorySaver", "configure_subprocess", "torch_memory_saver"]

_DEFAULT_TAG = "default"


def _is_set(variable: str) -> bool:
    return os.environ.get(variable, "").lower() in ("1", "true", "yes")


@dataclass
class _State:
    """What all savers share, as they do in that package."""

    # A tag there may have blocks with each kind of backup, so it has a region here for each.
    regions: dict[str, dict[_regions.Backup, str]] = field(default_factory=dict)
    retains_backup: bool = field(default_factory=lambda: _is_set("TMS_RETAIN_CPU_BACKUP"))
    folder: str | None = None

    def region_for(self, tag: str, on_host: bool, on_disk: bool) -> str:
        if on_host and on_disk:
            raise ValueError("a region has its backup either on the host or on the disk")
        backup: _regions.Backup = on_host
        if on_disk:
            backup = self.folder or os.environ.get("TMS_DISK_BACKUP_DIR") or tempfile.gettempdir()
            os.makedirs(backup, exist_ok=True)
        known = self.regions.setdefault(tag, {})
        name = known.get(backup) or (f"{tag} #{len(known) + 1}" if known else tag)
        _regions.create(name, backup)
        return known.setdefault(backup, name)

    def regions_of(self, tag: str | None) -> list[str]:
        chosen = [self.regions.get(tag, {})] if tag else self.regions.values()
        return [name for known in chosen for name in known.values()]


_state = _State()


class TorchMemorySaver:
    """Pauses and resumes the memory that was allocated in its regions."""

    enabled = True
    # vramp needs neither of that package's hooks, so this may be set to anything.
    hook_mode = "vramp"

    def region(
        self,
        tag: str = _DEFAULT_TAG,
        enable_cpu_backup: bool = False,
        enable_disk_backup: bool = False,
        cpu_backup_backend: str | None = None,
    ) -> AbstractContextManager[None]:
        """Allocates under `tag`. Every backend gives the host its memory back on resuming."""
        return _regions.region(_state.region_for(tag, enable_cpu_backup, enable_disk_backup))

    @contextmanager
    def cuda_graph(
        self,
        cuda_graph: Any,
        pool: Any = None,
        stream: Any = None,
        capture_error_mode: str = "global",
        tag: str = _DEFAULT_TAG,
        enable_cpu_backup: bool = False,
        cpu_backup_backend: str | None = None,
    ) -> Iterator[None]:
        """As `torch.cuda.graph`, with the graph's memory under `tag`."""
        import torch

        capture = torch.cuda.graph(cuda_graph, pool, stream, capture_error_mode)
        with capture, self.region(tag, enable_cpu_backup):
            yield

    def disable(self) -> AbstractContextManager[None]:
        """Allocates memory that is never paused."""
        return _regions.region(None)

    def pause(self, tag: str | None = None) -> None:
        """Gives back the memory of `tag`, or of all. Engines also pause tags that they never used."""
        if names := _state.regions_of(tag):
            _regions.sleep(*names, keep_pinned=_state.retains_backup)

    def resume(self, tag: str | None = None) -> None:
        """Has it again."""
        if names := _state.regions_of(tag):
            _regions.wake(*names)

    def get_cpu_backup(self, x: Any, zero_copy: bool = False) -> Any:
        """A copy of a paused tensor, or `None` if it has no backup. It is a copy in every case."""
        import torch

        if not x.is_contiguous():
            raise ValueError("the tensor is not contiguous")
        copy = torch.empty(x.shape, dtype=x.dtype, device="cpu")
        is_read = x.nbytes == 0 or _regions.read_backup(x.data_ptr(), x.nbytes, copy.data_ptr())
        return copy if is_read else None

    def set_disk_backup_dir(self, path: str) -> None:
        """Sets the folder for the regions that are entered from now on."""
        _state.folder = path

    @property
    def retain_cpu_backup(self) -> bool:
        """Whether backups stay pinned after resuming."""
        return _state.retains_backup

    @retain_cpu_backup.setter
    def retain_cpu_backup(self, retains: bool) -> None:
        _state.retains_backup = retains

    def _set_margin(self, size: int) -> None:
        import torch

        device = torch.cuda.current_device()
        _library.check(_library.load().vramp_set_headroom(device, ctypes.c_size_t(size)))

    memory_margin_bytes = property(
        fset=_set_margin, doc="What to leave free on the current device."
    )


torch_memory_saver = TorchMemorySaver()


def configure_subprocess() -> AbstractContextManager[None]:
    """Child processes need nothing preloaded."""
    return nullcontext()


def adapt_on_import() -> None:
    """Gives that package's class these methods. Its own would pause nothing, since they hook cudaMalloc."""
    after_import("torch_memory_saver", _adapt)


def _adapt(package: ModuleType) -> None:
    for name, method in vars(TorchMemorySaver).items():
        if "torch" in _library.served and not name.startswith("_"):
            setattr(package.TorchMemorySaver, name, method)


def follow_environment() -> None:
    """With `TMS_INIT_ENABLE=1`, all that is allocated outside a region goes under the default tag."""
    if _is_set("TMS_INIT_ENABLE"):
        backups = _is_set("TMS_INIT_ENABLE_CPU_BACKUP"), _is_set("TMS_INIT_ENABLE_DISK_BACKUP")
        _regions.set_default(_state.region_for(_DEFAULT_TAG, *backups))
