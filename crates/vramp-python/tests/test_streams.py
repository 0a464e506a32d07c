"""Memory that several streams use."""

import ctypes
import time

import pytest
import torch
from rig import MIB, RUNTIME, empty, filled, limit_to, overlap, scribble, stall, values

pytestmark = pytest.mark.usefixtures("cuda")
SIZE = 16 * MIB


def read_late(source, stream):
    """A copy of `source` that `stream` makes after a while."""
    copy = empty(len(source))
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        stall()
        return copy.copy_(source)


def test_a_recorded_block_is_held_until_the_other_stream_has_finished():
    side, source = torch.cuda.Stream(), filled(SIZE, 1)
    copy, ptr = read_late(source, side), source.data_ptr()
    source.record_stream(side)
    del source
    stats = torch.cuda.memory_stats()
    assert stats["active_bytes.all.current"] == stats["allocated_bytes.all.current"] + SIZE
    other = scribble(empty(SIZE))
    assert not overlap(other, ptr, SIZE)
    side.synchronize()
    assert values(copy) == {1}
    assert empty(SIZE).data_ptr() == ptr


def test_a_shortage_waits_for_a_recorded_block():
    side, source = torch.cuda.Stream(), filled(SIZE, 1)
    copy = read_late(source, side)
    limit_to(torch.cuda.memory_reserved() + MIB)
    source.record_stream(side)
    del source
    scribble(empty(SIZE))
    side.synchronize()
    assert values(copy) == {1}


@pytest.mark.parametrize("taker", ["a third stream", "empty_cache"])
def test_a_block_freed_before_its_stream_waits_for_the_user_stays_put(taker):
    owner, user, third = (torch.cuda.Stream() for _ in range(3))
    with torch.cuda.stream(owner):
        source = filled(SIZE, 1)
    copy = read_late(source, user)
    del source
    # The owner is idle, so an event on it alone would let the memory go.
    if taker == "empty_cache":
        torch.cuda.empty_cache()
    else:
        with torch.cuda.stream(third):
            scribble(empty(SIZE))
    owner.wait_stream(user)
    torch.cuda.synchronize()
    assert values(copy) == {1}


def test_streams_that_take_turns_share_memory_even_when_the_gpu_is_behind():
    base = torch.cuda.memory_reserved()
    for stream in [torch.cuda.Stream() for _ in range(4)]:
        with torch.cuda.stream(stream):
            stall(50)
            scribble(empty(1024 * MIB)[:MIB])
    assert torch.cuda.max_memory_reserved() - base < 1500 * MIB


def test_a_stuck_stream_holds_up_the_others_only_for_a_while():
    stuck, other = torch.cuda.Stream(), torch.cuda.Stream()
    with torch.cuda.stream(stuck):
        stall(3500)
        scribble(empty(1024 * MIB)[:MIB])
    with torch.cuda.stream(other):
        empty(1024 * MIB)
    assert not stuck.query()
    while not stuck.query():
        time.sleep(0.01)


def test_a_pools_block_of_an_external_stream_is_held_for_the_default_stream():
    handle, pool = ctypes.c_void_p(), torch.cuda.MemPool()
    assert RUNTIME.cudaStreamCreateWithPriority(ctypes.byref(handle), 1, 0) == 0
    external = torch.cuda.ExternalStream(handle.value)
    with torch.cuda.stream(external), torch.cuda.use_mem_pool(pool):
        source = filled(SIZE, 1)
    copy = read_late(source, torch.cuda.default_stream())
    source.record_stream(torch.cuda.default_stream())
    del source
    with torch.cuda.stream(external), torch.cuda.use_mem_pool(pool):
        scribble(empty(SIZE))
    assert values(copy) == {1}
    assert RUNTIME.cudaStreamDestroy(handle) == 0


def test_an_external_stream_may_be_destroyed_before_its_blocks_are_freed():
    blocks = []
    for _ in range(3):
        handle = ctypes.c_void_p()
        assert RUNTIME.cudaStreamCreate(ctypes.byref(handle)) == 0
        stream = torch.cuda.ExternalStream(handle.value)
        blocks[:] = [empty(SIZE)]
        blocks[0].record_stream(stream)
        with torch.cuda.stream(stream):
            stall(30)
            blocks.append(scribble(empty(SIZE)))
        assert RUNTIME.cudaStreamDestroy(handle) == 0
    blocks.clear()
    assert values(scribble(empty(2 * SIZE))) == {255}
