"""Regions: memory that can be given back to the driver, and had again at the same addresses."""

import ctypes
import os
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, fields
from typing import Any

from vramp import _library, _torch_regions

Backup = bool | str | os.PathLike[str]

_DEFAULT, _HOST, _FILE, _NONE = range(4)
_UNKNOWN_POINTER = 4


class SleepError(RuntimeError):
    """A region could not be entered, put to sleep or woken. None of its bytes are lost."""


@dataclass(frozen=True)
class RegionStats:
    """A region's figures, summed over the devices."""

    is_asleep: bool
    # What its live blocks occupy, asleep or not.
    allocated_bytes: int
    # The device memory that it holds, and that waking needs.
    reserved_bytes: int
    sleeping_bytes: int
    # What its backup holds of the host's memory or the disk.
    backup_bytes: int


class _RegionStats(ctypes.Structure):
    """`vramp_region_stats` of `vramp.h`."""

    _fields_ = (
        ("tag", ctypes.c_char_p),
        ("is_asleep", ctypes.c_bool),
        *(
            (f"{it}_bytes", ctypes.c_uint64)
            for it in ("allocated", "reserved", "sleeping", "backup")
        ),
    )


class _SleepOptions(ctypes.Structure):
    """`vramp_sleep_options`."""

    _fields_ = (
        ("everything", ctypes.c_bool),
        ("keep_pinned", ctypes.c_bool),
        ("discard_all", ctypes.c_bool),
        ("discarded", ctypes.POINTER(ctypes.c_void_p)),
        ("discarded_count", ctypes.c_size_t),
        ("discarded_tags", ctypes.POINTER(ctypes.c_char_p)),
        ("discarded_tag_count", ctypes.c_size_t),
    )


_RegionVisitor = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.POINTER(_RegionStats))


@contextmanager
def region(tag: str | None, backup: Backup | None = None) -> Iterator[None]:
    """Makes this thread allocate in the region `tag`, or with `None` in no region.

    That covers the backward passes that it runs, and the graphs that it captures.

    Args:
        tag: The region is made when this is first entered.
        backup: Where its bytes go while it sleeps: `True` for host memory, a folder for a file there, or
            `False` for nowhere, so that it wakes zeroed. It is set when the region is made, by default
            to `True`.
    """
    library = _serving_library()
    if tag is not None:
        create(tag, backup)
    _check(library.vramp_region_enter(None if tag is None else _encode(tag)))
    try:
        with (
            _torch_regions.backward_on_this_thread()
            if "torch" in _library.served
            else nullcontext()
        ):
            yield
    finally:
        library.vramp_region_leave()


def sleep(
    *tags: str,
    everything: bool = False,
    keep_pinned: bool = False,
    discard: bool | Iterable[Any] = False,
    force: bool = False,
) -> None:
    """Waits for the GPU, backs up those regions, or all, and gives their memory back to the driver.

    Until they wake, their tensors may be freed but not used, and their graphs must not be replayed.

    Args:
        everything: The memory outside all regions sleeps too, with a backup on the host.
        keep_pinned: A backup on the host stays pinned after waking, which makes the next sleep faster.
        discard: Tags, tensors or addresses of storages that need no backup this time. `True` is all.
        force: Disregards the tensors that PyTorch counts as sent and not released. That count stays up for
            good if the receiver has crashed, or has never opened the tensor.

    Raises:
        SleepError: a tag is unknown, the backup has no room, a graph is being captured, or another
            process has the memory open. Nothing has gone to sleep.
    """
    library, named = _serving_library(), _tag_array(tags)
    if not force and _torch_regions.is_open_without_vramp(tags, everything):
        raise SleepError(
            "vramp: a tensor of the memory that is to sleep has been sent to another process, which has not"
            " released it. If that process has ended or will never open it, pass force=True"
        )
    options = _SleepOptions(everything, keep_pinned, discard is True, *_discarded(discard))
    _check(
        library.vramp_sleep(*named, ctypes.byref(options), ctypes.c_size_t(ctypes.sizeof(options)))
    )
    if everything and (awake := regions()[None].reserved_bytes):
        warnings.warn(
            f"vramp: {awake} bytes stay awake, since only pages can sleep. They are plain memory, as with"
            " expandable_segments:False, or of a pool with its own allocator",
            stacklevel=2,
        )


def wake(*tags: str) -> None:
    """Gives those regions, or all that sleeps, their memory and their bytes back.

    Raises:
        torch.OutOfMemoryError: it says how much is missing, and a later call can succeed. Without
            PyTorch it is a `MemoryError`.
        SleepError: a tag is unknown, or a backup's file cannot be read.
    """
    _check(_serving_library().vramp_wake(*_tag_array(tags)))


def release_backups(*tags: str) -> None:
    """Gives the host back the backups that were kept pinned: now, or on waking for regions that sleep."""
    _check(_serving_library().vramp_release_backups(*_tag_array(tags)))


def regions() -> dict[str | None, RegionStats]:
    """The figures of each region by its tag, and under `None` those of the memory outside them."""
    found: dict[str | None, RegionStats] = {}

    def add(_: int | None, pointer: Any) -> None:
        stats = pointer.contents
        figures = {it.name: getattr(stats, it.name) for it in fields(RegionStats)}
        found[stats.tag and stats.tag.decode(errors="replace")] = RegionStats(**figures)

    _check(_library.load().vramp_visit_regions(_RegionVisitor(add), None))
    return found


def create(tag: str, backup: Backup | None) -> None:
    """Makes a region, unless it exists."""
    if backup is None or isinstance(backup, bool):
        kind, folder = {None: _DEFAULT, True: _HOST, False: _NONE}[backup], None
    else:
        kind, folder = _FILE, os.fsencode(backup)
    _check(_serving_library().vramp_region_create(_encode(tag), kind, folder))


def set_default(tag: str) -> None:
    """Makes it the region of all threads that have entered none."""
    _check(_serving_library().vramp_region_set_default(_encode(tag)))


def read_backup(ptr: int, size: int, host_ptr: int) -> bool:
    """Copies sleeping bytes to the host, and says whether they have a backup."""
    pointers = ctypes.c_void_p(ptr), ctypes.c_size_t(size), ctypes.c_void_p(host_ptr)
    status = _library.load().vramp_read_backup(*pointers)
    if status != _UNKNOWN_POINTER:
        _check(status)
    return bool(status == 0)


def _serving_library() -> ctypes.CDLL:
    # Otherwise a sleep would succeed, and free nothing.
    if not _library.served:
        raise SleepError(
            "vramp is not installed: call vramp.torch.install() or vramp.cupy.install() first, or start"
            " the script with `python -m vramp`"
        )
    if "torch" in _library.served:
        _torch_regions.adapt()
    return _library.load()


def _encode(tag: str) -> bytes:
    if not isinstance(tag, str):
        raise TypeError(f"a region's tag is a str, not {tag!r}")
    if not tag or "\0" in tag:
        raise ValueError(f"{tag!r} cannot be a region's tag")
    return tag.encode()


def _tag_array(tags: Sequence[str]) -> tuple[Any, ctypes.c_size_t]:
    return (ctypes.c_char_p * len(tags))(*map(_encode, tags)), ctypes.c_size_t(len(tags))


def _discarded(discard: bool | Iterable[Any]) -> tuple[Any, ...]:
    """The addresses and the tags, each as an array and its length."""
    listed = (
        []
        if isinstance(discard, bool)
        else [discard]
        if isinstance(discard, str)
        else list(discard)
    )
    blocks = [it for it in listed if not isinstance(it, str)]
    addresses = [it if isinstance(it, int) else it.untyped_storage().data_ptr() for it in blocks]
    tags = _tag_array([it for it in listed if isinstance(it, str)])
    return (ctypes.c_void_p * len(addresses))(*addresses), len(addresses), *tags


def _check(status: int) -> None:
    if status == 0:
        return
    message = f"vramp: {_library.last_error()}"
    if status != _library.OUT_OF_MEMORY:
        raise SleepError(message)
    if "torch" not in _library.served:
        raise MemoryError(message)
    import torch

    raise torch.OutOfMemoryError(message)
