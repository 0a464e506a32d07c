"""What PyTorch does behind a program's back that matters to regions."""

import functools
import struct
from collections.abc import Collection
from pathlib import Path
from typing import Any

from vramp import _library, _segments, _snapshots

# PyTorch counts each receiver of a tensor in a shared file, behind a header of this length.
_COUNTERS_START = 64
_COUNTER = struct.Struct("q")

# By the file and the index of its counter, the device and the address of each tensor that was sent.
_sent: dict[tuple[bytes, int], tuple[int, int]] = {}


def backward_on_this_thread() -> Any:
    """A region belongs to a thread, and PyTorch would hand a backward pass to threads of its own."""
    import torch

    return torch.autograd.set_multithreading_enabled(False)


@functools.cache
def adapt() -> None:
    """Prepares PyTorch for the first region, or the first sleep."""
    import torch

    # These allocate the random generator's seed, which every later graph writes at each replay.
    for name in ("capture_begin", "register_generator_state"):
        if original := getattr(torch.cuda.CUDAGraph, name, None):
            setattr(torch.cuda.CUDAGraph, name, _library.outside_regions()(original))
    _snapshots.add_our_keys()


def watch_sending() -> None:
    """Notes the tensors that are sent to other processes from now on."""
    import torch

    original, limit = torch.UntypedStorage._share_cuda_, 1024

    @functools.wraps(original)
    def share(storage: Any, *arguments: Any, **named: Any) -> Any:
        nonlocal limit
        shared = original(storage, *arguments, **named)
        device, _, _, _, file, index, *_ = shared
        if file:
            _sent[file, index] = device, storage.data_ptr()
        if len(_sent) > limit:
            _forget_released()
            limit = 2 * len(_sent) + 1024
        return shared

    torch.UntypedStorage._share_cuda_ = share


def is_open_without_vramp(tags: Collection[str], everything: bool) -> bool:
    """Whether a process that the library cannot ask may have a tensor of those regions, or of all.

    PyTorch's count also stays up for a handle that nobody opens. So it is used only for devices on which
    no receiver has shown that it has vramp.
    """

    def addresses_if_chosen(segment: _segments.Segment) -> range | None:
        tag = segment.region and segment.region.decode(errors="replace")
        is_chosen = everything if tag is None else not tags or tag in tags
        can_sleep = segment.is_mapped and not segment.is_asleep
        return range(segment.ptr, segment.ptr + segment.size) if is_chosen and can_sleep else None

    _forget_released()
    sent = list(_sent.values())
    unasked = {device for device, _ in sent if not _library.load().vramp_has_receivers(device)}
    chosen = [
        it for device in unasked for it in _segments.describe(device, addresses_if_chosen) if it
    ]
    return any(ptr in addresses for _, ptr in sent for addresses in chosen)


def _forget_released() -> None:
    @functools.cache
    def read(file: bytes) -> bytes:
        try:
            return Path("/dev/shm", file.decode().lstrip("/")).read_bytes()
        except FileNotFoundError:
            return b""

    for file, index in list(_sent):
        counter = _COUNTERS_START + index * _COUNTER.size
        if not read(file) or _COUNTER.unpack_from(read(file), counter)[0] <= 0:
            _sent.pop((file, index), None)
