"""vLLM's sleep mode, served by vramp's regions.

vLLM loads this plug-in through its entry point. It does nothing in a process without vramp.
"""

import functools
import gc
import importlib
from collections.abc import Collection, Iterator
from contextlib import AbstractContextManager, contextmanager
from importlib.util import find_spec
from types import ModuleType
from typing import Any

from vramp import _library, _regions
from vramp._imports import after_import

_DEFAULT_TAG, _GRAPH_TAG = "default", "cudagraph"
_BACKENDS = "vllm.device_allocator.sleep_mode_backend"


class Allocator:
    """vLLM's protocol `MemAllocator`, and what it asks of its own `CuMemAllocator` besides."""

    def __init__(self, deferrable_tags: Collection[str]) -> None:
        self._deferrable_tags = deferrable_tags
        # vLLM lists its own mappings here. A region's pages are vramp's alone.
        self.pointer_to_data: dict[int, Any] = {}
        self._tags: set[str] = set()
        self._graph_pool: Any = None

    def use_memory_pool(self, tag: str | None = None) -> AbstractContextManager[None]:
        """Allocates under `tag`."""
        _regions.create(tag or _DEFAULT_TAG, backup=None)
        self._tags.add(tag or _DEFAULT_TAG)
        return _regions.region(tag or _DEFAULT_TAG)

    @contextmanager
    def cudagraph_pool(self) -> Iterator[tuple[int, int]]:
        """Gives the pool to capture into, whose memory then sleeps too."""
        import torch

        self._graph_pool = self._graph_pool or torch.cuda.MemPool()
        with self.use_memory_pool(_GRAPH_TAG):
            yield self._graph_pool.id

    def sleep(
        self, offload_tags: tuple[str, ...] | str | None = None, discardable: Collection[int] = ()
    ) -> None:
        """Puts every tag to sleep. Only `offload_tags` are backed up, less the `discardable` storages."""
        backed_up = self._known(_DEFAULT_TAG if offload_tags is None else offload_tags)
        # Neither garbage nor idle pages should need a backup, or memory on waking.
        _empty_cache()
        if self._tags:
            _regions.sleep(*self._tags, discard=[*discardable, *self._tags.difference(backed_up)])

    def discard(self, tags: tuple[str, ...] | str) -> None:
        """Puts those tags to sleep with no backup."""
        if known := self._known(tags):
            _regions.sleep(*known, discard=True)

    def wake_up(self, tags: list[str] | None = None) -> None:
        """Wakes all tags, but a deferrable one only if `tags` has it or is `None`."""
        deferred = set() if tags is None else set(self._deferrable_tags) - set(tags)
        gc.collect()
        if chosen := self._tags - deferred:
            _regions.wake(*chosen)

    def get_current_usage(self) -> int:
        """The bytes of all its tags, asleep or not."""
        stats = _regions.regions()
        return sum(stats[it].reserved_bytes + stats[it].sleeping_bytes for it in self._tags)

    def release_pools(self) -> None:
        """vLLM calls it as it shuts down."""
        self._graph_pool = None

    def _known(self, tags: Collection[str] | str) -> list[str]:
        return [it for it in ([tags] if isinstance(tags, str) else tags) if it in self._tags]


def register() -> None:
    """The entry point. Under vramp it makes vLLM's default sleep backend use this module's allocator."""
    # An older vLLM has another protocol, and keeps its own allocator.
    if "torch" in _library.served and find_spec(_BACKENDS):
        _register_backend()
        after_import("vllm.device_allocator.cumem", _replace_allocator)


@functools.cache
def _register_backend() -> None:
    """A second name for that backend. vLLM may load its plug-ins twice, and refuses a name that it has."""
    importlib.import_module(_BACKENDS).SleepModeBackendFactory.register_backend(
        "vramp", _BACKENDS, "CuMemBackend"
    )


def _replace_allocator(cumem: ModuleType) -> None:
    # An allocator of vLLM's own that has been made already has memory, which only it can put to sleep.
    if hasattr(cumem, "DEFERRABLE_TAGS") and cumem.CuMemAllocator.instance is None:
        cumem.CuMemAllocator.instance = Allocator(cumem.DEFERRABLE_TAGS)


def _empty_cache() -> None:
    import torch

    gc.collect()
    torch.cuda.empty_cache()
