"""Figures of the cache that only CuPy's pool and hooks need, read through the C library."""

from vramp import _library, _segments

_BLOCK_STATE_IDLE = 0


def count_idle_blocks(device: int) -> int:
    """The idle blocks of every stream and pool that is awake. It walks all of the device's blocks."""

    def count(segment: _segments.Segment) -> int:
        blocks = segment.blocks[: 0 if segment.is_asleep else segment.block_count]
        return sum(it.state == _BLOCK_STATE_IDLE for it in blocks)

    return sum(_segments.describe(device, count))


def bytes_acquired(device: int) -> int:
    """All bytes that the cache has got from the driver, also those that it has since returned."""
    # This is `all.reserved_bytes.added`.
    return int(_library.stats(device).all[6][2])


def requested_size(ptr: int) -> int:
    """The bytes that were asked for the live block at `ptr`."""
    if (block := _library.find(ptr)) is None:
        raise RuntimeError(f"vramp: {_library.last_error()}")
    return int(block.size)
