"""Pools with an allocator of their own, and pools that split no segment."""

import itertools
import threading

import pytest
import torch
from rig import MIB, PlugIn, empty, filled, limit_to, scribble, segment_of, values

pytestmark = pytest.mark.usefixtures("cuda")
SIZE = 32 * MIB


def segments_in(pool):
    return {it["address"]: it["total_size"] for it in pool.snapshot()}


def bare_addresses():
    """Adjacent segments with no memory behind them, as SGLang's arena gives."""
    end = [0x7100_0000_0000]

    def get(size):
        end[0] += size
        return end[0] - size

    return PlugIn(get, put=lambda _: None)


def test_segments_are_exactly_those_that_the_plug_in_gave_and_go_back_with_the_pool():
    plug_in, allocated = PlugIn(), torch.cuda.memory_allocated()
    pool = torch.cuda.MemPool(plug_in.allocator)
    sizes = [512, 1024, 3 * MIB, 4 * MIB, 63 * MIB]
    with torch.cuda.use_mem_pool(pool):
        tensors = [filled(size, index) for index, size in enumerate(sizes)]
    assert list(plug_in.segments.values()) == [2 * MIB, 20 * MIB, 64 * MIB]
    assert segments_in(pool) == plug_in.segments
    assert sum(it["allocated_size"] for it in pool.snapshot()) == sum(sizes)
    assert not any(it["is_expandable"] for it in pool.snapshot())
    assert torch.cuda.memory_allocated() - allocated == sum(sizes)
    assert [values(it) for it in tensors] == [{index} for index in range(len(sizes))]
    del tensors
    torch.cuda.empty_cache()
    assert len(plug_in.segments) == 3
    del pool
    assert plug_in.segments == {}


def test_a_tensor_that_outlives_its_pool_keeps_its_segment():
    plug_in = PlugIn()
    pool = torch.cuda.MemPool(plug_in.allocator)
    with torch.cuda.use_mem_pool(pool):
        kept, _ = filled(SIZE, 1), empty(SIZE)
    del pool, _
    torch.cuda.empty_cache()
    assert list(plug_in.segments) == [kept.data_ptr()] and values(kept) == {1}
    del kept
    torch.cuda.empty_cache()
    assert plug_in.segments == {}


def test_adjacent_segments_are_never_joined_touched_or_lent():
    plug_in = bare_addresses()
    pool = torch.cuda.MemPool(plug_in.allocator)
    with torch.cuda.use_mem_pool(pool):
        [empty(SIZE) for _ in range(3)]
        empty(2 * SIZE)
    assert list(plug_in.segments.values()) == [SIZE] * 3 + [2 * SIZE]
    limit_to(torch.cuda.memory_reserved() + MIB)
    pytest.raises(torch.OutOfMemoryError, empty, SIZE)
    assert segments_in(pool) == plug_in.segments and len(plug_in.segments) == 4
    del pool


def test_a_pool_that_is_asked_to_lend_lends_only_what_it_has():
    plug_in = PlugIn()
    pool = torch.cuda.MemPool(plug_in.allocator, use_on_oom=True)
    with torch.cuda.use_mem_pool(pool):
        address = empty(SIZE).data_ptr()
    limit_to(torch.cuda.memory_reserved() + MIB)
    lent = empty(SIZE)
    pytest.raises(torch.OutOfMemoryError, empty, SIZE)
    assert list(plug_in.segments) == [address] == [lent.data_ptr()]
    del lent, pool


def test_addresses_with_no_memory_take_no_room_from_the_cache():
    plug_in, total = bare_addresses(), torch.cuda.mem_get_info()[1]
    pool = torch.cuda.MemPool(plug_in.allocator, no_split=True)
    with torch.cuda.use_mem_pool(pool):
        arena = [empty(2 * total), empty(4096)]
    assert [it.data_ptr() for it in arena] == list(plug_in.segments)
    assert values(filled(SIZE, 2)) == {2}
    del arena, pool


def test_without_a_plug_in_no_split_gives_each_tensor_a_plain_segment():
    pool = torch.cuda.MemPool(no_split=True)
    with torch.cuda.use_mem_pool(pool):
        empty(4 * SIZE)
        tensors = [filled(size, 3) for size in (512, 4 * MIB, 4 * MIB)]
    assert [segment_of(it)["address"] for it in tensors] == [it.data_ptr() for it in tensors]
    assert [len(it["blocks"]) for it in pool.snapshot()] == [1] * 4
    assert all(values(it) == {3} for it in tensors)


def test_a_graph_is_captured_into_such_a_pool():
    plug_in, source, graph = PlugIn(), filled(SIZE, 4), torch.cuda.CUDAGraph()
    pool = torch.cuda.MemPool(plug_in.allocator)
    with torch.cuda.graph(graph, pool=pool.id):
        output = source.clone().clone()
        scribble(empty(SIZE))
    assert output.data_ptr() in plug_in.segments and len(plug_in.segments) == 2
    torch.cuda.empty_cache()
    graph.replay()
    assert values(output) == {4}
    del graph, output, pool
    assert plug_in.segments == {}


def test_a_plug_in_with_no_room_is_asked_again_after_a_trim_and_then_refuses():
    has_room = [False]

    def get(size):
        return PlugIn.malloc(size) if has_room[0] and torch.cuda.memory_reserved() == before else 0

    before, plug_in = torch.cuda.memory_reserved(), PlugIn(get)
    pool = torch.cuda.MemPool(plug_in.allocator)
    with torch.cuda.use_mem_pool(pool):
        pytest.raises(torch.OutOfMemoryError, empty, SIZE)
    has_room[0] = True
    empty(SIZE)
    with torch.cuda.use_mem_pool(pool):
        assert values(filled(SIZE, 5)) == {5}
    del pool


@pytest.mark.parametrize(
    ("addresses", "cause"), [([8, 8], "not aligned"), ([0, 0, 0], "which the pool has already")]
)
def test_a_bad_address_from_the_plug_in_is_an_error(addresses, cause):
    given = iter(addresses)
    plug_in = PlugIn(lambda _: 0x7100_0000_0000 + next(given), put=lambda _: None)
    pool = torch.cuda.MemPool(plug_in.allocator)
    with torch.cuda.use_mem_pool(pool), pytest.raises(RuntimeError, match=cause):
        [empty(SIZE) for _ in addresses]
    del pool


def test_a_plug_in_may_free_its_pools_tensors_and_wait_for_other_threads():
    garbage, calls = [], itertools.count()

    def disturb():
        other = threading.Thread(target=torch.cuda.memory_snapshot)
        other.start()
        other.join(timeout=20)
        garbage.clear()
        return not other.is_alive() and next(calls) >= 0

    plug_in = PlugIn(
        lambda size: PlugIn.malloc(size) if disturb() else 0,
        lambda ptr: disturb() and PlugIn.release(ptr),
    )
    pool = torch.cuda.MemPool(plug_in.allocator)
    with torch.cuda.use_mem_pool(pool):
        garbage.append(empty(SIZE))
        assert values(filled(2 * SIZE, 6)) == {6}
    del pool
    assert next(calls) == 4 and plug_in.segments == {}


def test_the_history_names_each_segment_with_its_pool():
    plug_in = PlugIn()
    torch.cuda.memory._record_memory_history()
    pool = torch.cuda.MemPool(plug_in.allocator)
    with torch.cuda.use_mem_pool(pool):
        address = empty(SIZE).data_ptr()
    del pool
    entries = torch.cuda.memory._snapshot()["device_traces"][0]
    found = [(it["action"], it["addr"], it["size"]) for it in entries if "segment" in it["action"]]
    assert found == [("segment_alloc", address, SIZE), ("segment_free", address, SIZE)]
