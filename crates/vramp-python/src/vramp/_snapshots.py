"""What vramp adds to PyTorch's memory snapshots."""

import functools
from typing import Any

from vramp import _segments

_PLAIN = {"region": None, "is_asleep": False, "spilled_size": 0}


@functools.cache
def add_our_keys() -> None:
    """Gives each segment the keys of `_PLAIN`, for which PyTorch's own type has no place."""
    import torch

    original = torch._C._cuda_memorySnapshot

    @functools.wraps(original)
    def take(*arguments: Any) -> Any:
        snapshot = original(*arguments)
        devices = {segment["device"] for segment in snapshot["segments"]}
        known = dict(it for device in devices for it in _segments.describe(device, _keys_of))
        for segment in snapshot["segments"]:
            segment.update(known.get(segment["address"], _PLAIN))
        return snapshot

    torch._C._cuda_memorySnapshot = take


def _keys_of(segment: _segments.Segment) -> tuple[int, dict[str, Any]]:
    region = segment.region and segment.region.decode(errors="replace")
    keys = {"region": region, "is_asleep": segment.is_asleep, "spilled_size": segment.spilled_size}
    return segment.ptr, keys
