"""Graphs and MemPool."""

import threading

import pytest
import torch
from rig import MIB, empty, filled, limit_to, overlap, scribble, stall, values

pytestmark = pytest.mark.usefixtures("cuda")
SIZE = 8 * MIB


def capture(source, pool=None):
    """A graph that copies `source` to its output by way of scratch, and that scratch's address."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, pool=pool):
        scratch = source.clone()
        output, ptr = scratch.clone(), scratch.data_ptr()
        del scratch
    return graph, output, ptr


def test_a_graphs_scratch_stays_its_own_through_other_work_and_trims():
    source = filled(SIZE, 1)
    graph, output, scratch = capture(source)
    torch.cuda.empty_cache()
    bystander = filled(SIZE, 9)
    assert not overlap(bystander, scratch, SIZE)
    for value in (2, 3):
        source.copy_(filled(SIZE, value))
        graph.replay()
        assert (values(output), values(bystander)) == ({value}, {9})


def test_graphs_of_one_pool_share_scratch_and_free_it_with_the_last():
    source = filled(SIZE, 1)
    base = torch.cuda.memory_reserved()
    first, _, scratch = capture(source)
    second, output, second_scratch = capture(source, first.pool())
    assert second_scratch == scratch
    del first, _
    torch.cuda.empty_cache()
    second.replay()
    assert values(output) == {1}
    del second, output
    torch.cuda.empty_cache()
    assert torch.cuda.memory_reserved() <= base + 2 * MIB


def test_a_graph_may_be_dropped_while_it_runs():
    source, result = filled(SIZE, 4), empty(SIZE)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result.copy_(source.clone())
    with torch.cuda.stream(torch.cuda.Stream()):
        stall()
        graph.replay()
    del graph
    empty(200 * MIB)
    torch.cuda.synchronize()
    assert values(result) == {4}


def test_a_side_stream_joins_the_pool_and_holds_back_what_is_recorded_for_it():
    source, side, graph = filled(SIZE, 5), torch.cuda.Stream(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        main, scratch = torch.cuda.current_stream(), source.clone()
        side.wait_stream(main)
        with torch.cuda.stream(side):
            output = scratch.clone()
        scratch.record_stream(side)
        ptr = scratch.data_ptr()
        del scratch
        assert not overlap(scribble(empty(SIZE)), ptr, SIZE)
        main.wait_stream(side)
    graph.replay()
    assert values(output) == {5}
    assert torch._C._cuda_checkPoolLiveAllocations(0, graph.pool(), {output.data_ptr()})


def test_a_recorded_block_is_reused_in_its_capture_once_its_stream_follows_the_other():
    passed, side, graph = filled(SIZE, 5), torch.cuda.Stream(), torch.cuda.CUDAGraph()
    source, addresses = passed, set()
    with torch.cuda.graph(graph):
        main = torch.cuda.current_stream()
        for _ in range(24):
            sent = passed.clone()
            side.wait_stream(main)
            with torch.cuda.stream(side):
                passed = sent.clone()
            sent.record_stream(side)
            addresses |= {sent.data_ptr(), passed.data_ptr()}
            del sent
            # This would overwrite what the side stream is reading, if it got those bytes.
            scribble(empty(SIZE))
            main.wait_stream(side)
            passed.record_stream(main)
    graph.replay()
    assert values(source) == values(passed) == {5}
    assert len(addresses) <= 4


@pytest.mark.parametrize("reads_edges", [False, True])
def test_a_wait_that_a_kernel_follows_at_once_is_seen_only_by_reading_edges(reads_edges):
    configure = torch._C._accelerator_setAllocatorSettings
    source, side, graph = filled(SIZE, 5), torch.cuda.Stream(), torch.cuda.CUDAGraph()
    target = empty(SIZE)
    configure(f"graph_capture_record_stream_reuse:{reads_edges}")
    with torch.cuda.graph(graph):
        configure("graph_capture_record_stream_reuse:False")
        main, sent = torch.cuda.current_stream(), source.clone()
        address = sent.data_ptr()

        def pass_through_side(tensor):
            side.wait_stream(main)
            with torch.cuda.stream(side):
                target.copy_(tensor)
            main.wait_stream(side)

        pass_through_side(sent)
        sent.record_stream(side)
        del sent
        source.copy_(target)
        assert (empty(SIZE).data_ptr() == address) == reads_edges
        pass_through_side(source)
        assert scribble(empty(SIZE)).data_ptr() == address
    graph.replay()
    assert values(target) == {5}


@pytest.mark.gpu
def test_recorded_blocks_are_reused_while_another_thread_gives_the_capture_work():
    counts, side, graph = torch.zeros(2, device="cuda"), torch.cuda.Stream(), torch.cuda.CUDAGraph()
    own, other, rounds, addresses = counts[:1], counts[1:], 3000, set()

    def launch():
        with torch.cuda.stream(side):
            for _ in range(2 * rounds):
                other.add_(1)

    with torch.cuda.graph(graph, capture_error_mode="relaxed"):
        main, thread = torch.cuda.current_stream(), threading.Thread(target=launch)
        side.wait_stream(main)
        thread.start()
        for _ in range(rounds):
            sent = own + 1
            side.wait_stream(main)
            with torch.cuda.stream(side):
                own.copy_(sent)
            sent.record_stream(side)
            addresses.add(sent.data_ptr())
            del sent
            main.wait_stream(side)
        thread.join()
        main.wait_stream(side)
    graph.replay()
    assert counts.tolist() == [rounds, 2 * rounds] and len(addresses) < rounds


def test_a_large_tensor_in_a_pool_takes_one_driver_allocation():
    pool, before = torch.cuda.MemPool(), torch.cuda.memory_stats().get("num_device_alloc", 0)
    with torch.cuda.use_mem_pool(pool):
        tensors = [empty(100 * MIB) for _ in range(10)]
    assert torch.cuda.memory_stats()["num_device_alloc"] - before == len(tensors)


def test_a_block_with_work_from_before_the_capture_is_not_reused_in_it():
    side, first, second = torch.cuda.Stream(), torch.cuda.CUDAGraph(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(first):
        older = scribble(empty(SIZE))
    older.record_stream(side)
    ptr = older.data_ptr()
    with torch.cuda.graph(second, pool=first.pool()):
        main = torch.cuda.current_stream()
        side.wait_stream(main)
        del older
        main.wait_stream(side)
        assert not overlap(scribble(empty(SIZE)), ptr, SIZE)


def test_another_thread_allocates_and_trims_during_a_capture():
    source, graph, outside = filled(SIZE, 6), torch.cuda.CUDAGraph(), []
    side = torch.cuda.Stream()

    def bystander():
        with torch.cuda.stream(side):
            empty(100 * MIB)
            torch.cuda.empty_cache()
            outside.append(empty(SIZE))

    with torch.cuda.graph(graph):
        output = source.clone()
        thread = threading.Thread(target=bystander)
        thread.start()
        thread.join()
    graph.replay()
    assert (values(output), len(outside)) == ({6}, 1)
    assert torch._C._cuda_checkPoolLiveAllocations(0, graph.pool(), {output.data_ptr()})


def test_running_out_during_a_capture_takes_the_caches_idle_memory_first():
    graph = torch.cuda.CUDAGraph()
    limit_to(torch.cuda.memory_reserved() + 300 * MIB)
    empty(256 * MIB)
    with torch.cuda.stream(torch.cuda.Stream()):
        graph.capture_begin()
        output = scribble(empty(200 * MIB)[:MIB])
        with pytest.raises(torch.OutOfMemoryError):
            empty(200 * MIB)
        graph.capture_end()
    graph.replay()
    assert values(output) == {255}


def test_a_checkpoint_frees_later_blocks_and_brings_back_its_own():
    source = filled(SIZE, 1)
    graph, output, _ = capture(source)
    state, ptr = torch._C._cuda_getCheckpointState(0, graph.pool()), output.data_ptr()
    del output
    later, stale, _ = capture(filled(2 * SIZE, 1), graph.pool())

    torch._C._cuda_setCheckpointPoolState(0, state, [stale.untyped_storage()._cdata], [])
    assert not torch._C._has_Standard_Deleter(stale.untyped_storage()._cdata)
    assert torch._C._cuda_checkPoolLiveAllocations(0, graph.pool(), {ptr})
    _, successor, scratch = capture(source, later.pool())
    assert not overlap(successor, ptr, SIZE) and scratch != ptr
    torch.cuda.caching_allocator_delete(ptr)


def test_a_mem_pool_serves_its_thread_and_keeps_its_memory():
    pool, elsewhere = torch.cuda.MemPool(), []
    with torch.cuda.use_mem_pool(pool):
        assert pool.use_count() == 2
        ptr = empty(SIZE).data_ptr()
        thread = threading.Thread(target=lambda: elsewhere.append(empty(SIZE)))
        thread.start()
        thread.join()
    torch.cuda.empty_cache()
    assert not overlap(elsewhere[0], ptr, SIZE)
    assert sum(segment["total_size"] for segment in pool.snapshot()) == SIZE
    with torch.cuda.use_mem_pool(pool):
        survivor = filled(SIZE, 3)
        with torch.cuda.stream(torch.cuda.Stream()):
            assert not overlap(empty(SIZE), ptr, SIZE)
    assert (survivor.data_ptr(), pool.use_count()) == (ptr, 1)
    del pool
    assert values(survivor) == {3}


@pytest.mark.parametrize("lends", [False, True])
def test_a_mem_pool_lends_on_a_shortage_if_asked_to(lends):
    pool = torch.cuda.MemPool(use_on_oom=lends)
    with torch.cuda.use_mem_pool(pool):
        ptr = empty(100 * MIB).data_ptr()
    limit_to(torch.cuda.memory_reserved() + MIB)
    if lends:
        assert empty(90 * MIB).data_ptr() == ptr
    else:
        pytest.raises(torch.OutOfMemoryError, empty, 90 * MIB)
