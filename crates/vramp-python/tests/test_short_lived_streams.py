"""Pools that serve streams which are destroyed without notice."""

import pytest
import torch
from rig import (
    MIB,
    RUNTIME,
    PlugIn,
    allocating,
    empty,
    filled,
    limit_to,
    new_raw_stream,
    scribble,
    stall,
    values,
)

pytestmark = pytest.mark.usefixtures("cuda")
SIZE = 16 * MIB


@pytest.fixture
def streams():
    """Makes streams that live to the end of the test. To vramp, they are as those that are destroyed
    and whose handles the driver never gives out again."""
    handles = []

    def make():
        handles.append(new_raw_stream())
        return handles[-1]

    yield make
    assert all(RUNTIME.cudaStreamDestroy(it) == 0 for it in handles)


def having_seen_a_stream_go(pool):
    """Gives it short-lived streams until one gets the handle of an earlier one."""
    seen = set()
    for _ in range(1000):
        handle = new_raw_stream()
        with allocating(pool, handle):
            empty(512)
        assert RUNTIME.cudaStreamDestroy(handle) == 0
        if handle.value in seen:
            return pool
        seen.add(handle.value)
    pytest.fail("no handle was given out again")


def large_segments(pool):
    return {it["address"] for it in pool.snapshot() if it["total_size"] >= SIZE}


def kept_by_a_trim(pool, new_stream):
    """The large segments that `empty_cache` leaves, once `new_stream` has allocated in the pool."""
    with allocating(pool, new_stream):
        empty(512)
    torch.cuda.empty_cache()
    return large_segments(pool)


def test_a_pool_lets_go_of_the_memory_of_destroyed_streams():
    # Until a handle returns the pool keeps everything, and a real driver may take long for that.
    pool = having_seen_a_stream_go(torch.cuda.MemPool())
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    base, handles = torch.cuda.memory_reserved(), set()
    limit_to(base + 1024 * MIB)
    for _ in range(100):
        handle = new_raw_stream()
        handles.add(handle.value)
        with allocating(pool, handle):
            scribble(empty(SIZE))
        assert RUNTIME.cudaStreamDestroy(handle) == 0
    assert torch.cuda.max_memory_reserved() - base <= 512 * MIB + (len(handles) + 2) * SIZE
    torch.cuda.empty_cache()
    assert torch.cuda.memory_reserved() - base <= len(handles) * SIZE


def test_streams_whose_handles_never_return_do_not_fill_a_pool(streams):
    base, pool = torch.cuda.memory_reserved(), having_seen_a_stream_go(torch.cuda.MemPool())
    limit_to(base + 16 * SIZE)
    for _ in range(50):
        with allocating(pool, streams()):
            scribble(empty(SIZE))
    empty(15 * SIZE)
    torch.cuda.empty_cache()
    assert torch.cuda.memory_reserved() - base == SIZE


def test_a_block_that_outlives_its_stream_keeps_no_other_memory(streams):
    base, pool = torch.cuda.memory_reserved(), having_seen_a_stream_go(torch.cuda.MemPool())
    limit_to(base + 16 * SIZE)
    results = []
    for index in range(30):
        with allocating(pool, streams()):
            scribble(empty(SIZE))
            results.append(filled(512, index))
    assert [values(it) for it in results] == [{index} for index in range(30)]


def test_a_pool_with_its_own_allocator_reuses_their_segments_and_returns_none(streams):
    returned = []
    plug_in = PlugIn(put=lambda ptr: (returned.append(ptr), PlugIn.release(ptr)))
    pool = having_seen_a_stream_go(torch.cuda.MemPool(plug_in.allocator))
    limit_to(torch.cuda.memory_reserved() + 16 * SIZE)
    for _ in range(50):
        with allocating(pool, streams()):
            scribble(empty(SIZE))
    torch.cuda.empty_cache()
    assert len(large_segments(pool)) <= 10 and returned == []
    del pool


def test_a_stream_takes_over_memory_only_after_the_work_on_it(streams):
    plug_in, copy = PlugIn(), empty(SIZE)
    pool = having_seen_a_stream_go(torch.cuda.MemPool(plug_in.allocator))
    first, second = streams(), streams()
    with allocating(pool, first):
        source = filled(SIZE, 1)
        stall()
        copy.copy_(source)
    ptr = source.data_ptr()
    del source
    limit_to(torch.cuda.memory_reserved())
    with allocating(pool, second):
        assert scribble(empty(SIZE)).data_ptr() == ptr
    torch.cuda.synchronize()
    assert values(copy) == {1}
    del pool


def test_streams_whose_small_results_live_a_little_longer_share_a_few_hundred_pages(streams):
    base, pool = torch.cuda.memory_reserved(), having_seen_a_stream_go(torch.cuda.MemPool())
    for _ in range(400):
        with allocating(pool, streams()):
            _result = scribble(empty(512))
    assert torch.cuda.memory_reserved() - base <= 258 * 2 * MIB


def test_a_stream_that_is_alive_after_all_gets_its_memory_back_and_keeps_it(streams):
    pool, lasting = having_seen_a_stream_go(torch.cuda.MemPool()), streams()
    with allocating(pool, lasting):
        ptr = empty(SIZE).data_ptr()
    with allocating(pool, streams()):
        empty(512)
    with allocating(pool, lasting):
        assert empty(SIZE).data_ptr() == ptr
    torch.cuda.empty_cache()
    assert large_segments(pool) == {ptr}


def test_a_pool_that_has_seen_no_stream_go_keeps_all_its_memory(streams):
    pool = torch.cuda.MemPool()
    for _ in range(3):
        with allocating(pool, streams()):
            empty(SIZE)
    torch.cuda.empty_cache()
    assert len(large_segments(pool)) == 3


def test_a_graph_keeps_a_block_of_a_stream_that_was_taken_for_gone(streams):
    pool, graph = having_seen_a_stream_go(torch.cuda.MemPool()), torch.cuda.CUDAGraph()
    with allocating(pool, streams()):
        workspace = empty(SIZE)
    with allocating(pool, streams()):
        empty(512)
    with torch.cuda.graph(graph):
        scribble(workspace)
    ptr = workspace.data_ptr()
    del workspace
    assert kept_by_a_trim(pool, streams()) == {ptr}
    graph.replay()


def test_a_graph_keeps_a_block_that_another_stream_allocated_and_freed_during_its_capture(streams):
    pool, graph = having_seen_a_stream_go(torch.cuda.MemPool()), torch.cuda.CUDAGraph()
    other = streams()
    with allocating(pool, other):
        empty(SIZE)
    with torch.cuda.graph(graph):
        with allocating(pool, other):
            workspace = empty(SIZE)
        ptr = scribble(workspace).data_ptr()
        del workspace
    assert kept_by_a_trim(pool, streams()) == {ptr}
    graph.replay()


def test_a_checkpoint_keeps_the_memory_of_its_streams(streams):
    pool = having_seen_a_stream_go(torch.cuda.MemPool())
    with allocating(pool, streams()):
        ptr = empty(SIZE).data_ptr()
    checkpoint = torch._C._cuda_getCheckpointState(0, pool.id)
    assert kept_by_a_trim(pool, streams()) == {ptr}
    del checkpoint


def test_a_shortage_during_a_capture_releases_their_memory(streams):
    base, pool = torch.cuda.memory_reserved(), having_seen_a_stream_go(torch.cuda.MemPool())
    for _ in range(8):
        with allocating(pool, streams()):
            scribble(empty(SIZE))
    torch.cuda.synchronize()
    limit_to(base + 10 * SIZE)
    graph = torch.cuda.CUDAGraph()
    # `torch.cuda.graph` would empty the cache first.
    with torch.cuda.stream(torch.cuda.Stream()):
        graph.capture_begin()
        try:
            scribble(empty(6 * SIZE))
        finally:
            graph.capture_end()
    assert len(large_segments(pool)) <= 4


def test_two_streams_that_last_do_not_keep_taking_each_others_memory(streams):
    plug_in = PlugIn()
    pool = having_seen_a_stream_go(torch.cuda.MemPool(plug_in.allocator))
    addresses = []
    for stream in [streams(), streams()] * 3:
        with allocating(pool, stream):
            addresses.append(empty(1100 * MIB).data_ptr())
    # The second takes over what the first has left, since that is over 1 GiB. Then each has its own.
    first, second = addresses[2:4]
    assert addresses == [second, second, first, second, first, second] and first != second
    del pool
