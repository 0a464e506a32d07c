"""What PyTorch does for the report, for CuPy: a stack for each block, and a snapshot at a refusal."""

import sys
from collections.abc import Callable
from functools import partial
from typing import Any

from vramp import _library, _segments
from vramp._frames import outside_vramp
from vramp._refusals import Refusal, frames_of

# PyTorch's names for the values of `vramp_block_state`.
_STATES = ["inactive", "active_allocated", "active_pending_free"]


class Watcher:
    """CuPy's pool tells it of each allocation and each refusal."""

    def __init__(self, on_refusal: Callable[[Refusal], None]) -> None:
        self._on_refusal = on_refusal
        # Of the live blocks, by their addresses.
        self.stacks: dict[int, list[dict[str, Any]]] = {}

    def note_allocation(self, ptr: int) -> None:
        """Keeps the caller's stack."""
        self.stacks[ptr] = frames_of(outside_vramp(sys._getframe()))

    def note_refusal(self, device: int, size: int, stream: int, device_free: int) -> None:
        """Passes on the caller's latest failure."""
        segments = partial(_segments.describe, device, self._describe)
        message, caller = _library.last_error(), outside_vramp(sys._getframe())
        self._on_refusal(Refusal(device, size, device_free, message, caller, stream, segments))

    def _describe(self, segment: _segments.Segment) -> dict[str, Any]:
        blocks = [
            {
                "size": it.size,
                "requested_size": it.requested_size,
                "state": _STATES[it.state],
                "frames": self.stacks.get(it.ptr, []),
            }
            for it in segment.blocks[: segment.block_count]
        ]
        return {
            "device": segment.device,
            "address": segment.ptr,
            "total_size": segment.size,
            "stream": segment.stream or 0,
            "segment_type": "small" if segment.is_small else "large",
            "segment_pool_id": tuple(segment.pool),
            "is_expandable": segment.is_mapped,
            "is_asleep": segment.is_asleep,
            "spilled_size": segment.spilled_size,
            "blocks": blocks,
        }
