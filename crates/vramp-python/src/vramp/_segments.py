"""A device's segments, read through the C library."""

import ctypes
from collections.abc import Callable
from typing import TypeVar

from vramp import _library

T = TypeVar("T")


class _SegmentBlock(ctypes.Structure):
    """`vramp_segment_block` of `vramp.h`."""

    _fields_ = (
        ("ptr", ctypes.c_void_p),
        ("size", ctypes.c_size_t),
        ("requested_size", ctypes.c_size_t),
        ("state", ctypes.c_int),
    )


class Segment(ctypes.Structure):
    """`vramp_segment` of `vramp.h`."""

    _fields_ = (
        ("device", ctypes.c_int),
        ("ptr", ctypes.c_void_p),
        ("size", ctypes.c_size_t),
        ("stream", ctypes.c_void_p),
        ("pool", ctypes.c_uint64 * 2),
        ("is_small", ctypes.c_bool),
        ("is_mapped", ctypes.c_bool),
        ("blocks", ctypes.POINTER(_SegmentBlock)),
        ("block_count", ctypes.c_size_t),
        ("serial", ctypes.c_uint64),
        ("reservation", ctypes.c_void_p),
        ("reservation_size", ctypes.c_size_t),
        ("is_asleep", ctypes.c_bool),
        ("region", ctypes.c_char_p),
        ("spilled_size", ctypes.c_size_t),
    )


_Visitor = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.POINTER(Segment))


def describe(device: int, look: Callable[[Segment], T]) -> list[T]:
    """What `look` makes of each segment, which it must not keep."""
    found: list[T] = []
    visit = _Visitor(lambda _, segment: found.append(look(segment.contents)))
    _library.check(_library.load().vramp_visit_segments(device, visit, None))
    return found
