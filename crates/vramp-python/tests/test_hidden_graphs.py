"""Graphs that vramp cannot see: other libraries' captures, and replays that name freed blocks."""

from ctypes import c_void_p

import pytest
import torch
from differential.generator import GLOBAL, RELAXED, THREAD_LOCAL
from differential.player import ForeignGraph
from rig import (
    MIB,
    RUNTIME,
    SCRIPTS,
    allocating,
    empty,
    filled,
    finish,
    limit_to,
    new_raw_stream,
    overlap,
    scribble,
    stall,
    start,
    values,
)

pytestmark = pytest.mark.usefixtures("cuda")
SIZE = 32 * MIB


def assert_spares_bystanders(replay):
    """They are on another stream, and come after a wait, so nothing but the graph holds the bytes."""
    bystanders = []
    for size in (SIZE, SIZE, 8 * SIZE, SIZE):
        torch.cuda.synchronize()
        bystanders.append(filled(size, 9))
    replay()
    torch.cuda.synchronize()
    assert all(values(it) == {9} for it in bystanders)


def stitched():
    """A tensor at an alias mapping, and the tensors between its pieces."""
    row = [empty(SIZE) for _ in range(6)]
    holes = [it.data_ptr() for it in row[::2]]
    del row[::2]
    tensor = empty(2 * SIZE)
    assert not any(overlap(tensor, ptr, SIZE) for ptr in holes)
    return tensor, row


@pytest.mark.parametrize("mode", [GLOBAL, THREAD_LOCAL, RELAXED])
def test_the_scratch_of_a_foreign_capture_goes_to_no_other_stream(mode):
    stream = torch.cuda.Stream()
    with torch.cuda.stream(stream):
        graph = ForeignGraph(c_void_p(stream.cuda_stream), mode)
        scribble(empty(SIZE))
        graph.end(stream)
    assert_spares_bystanders(lambda: graph.replay(stream))
    graph.reset()


@pytest.mark.parametrize("is_stitched", [False, True])
def test_a_freed_workspace_stays_mapped_for_its_graph(is_stitched):
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    with torch.cuda.stream(stream):
        workspace, _others = stitched() if is_stitched else (empty(SIZE), None)
    with torch.cuda.graph(graph, stream=stream):
        scribble(workspace)
    del workspace
    assert_spares_bystanders(graph.replay)


def test_a_workspace_in_a_deleted_graphs_pool_stays_mapped():
    first, second = torch.cuda.CUDAGraph(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(first):
        workspace = scribble(empty(SIZE))
    with torch.cuda.graph(second):
        scribble(workspace)
    del workspace, first
    # Its destructor empties that pool, and must leave the graph's alone.
    pool = torch.cuda.MemPool()
    with torch.cuda.use_mem_pool(pool):
        ptr = empty(SIZE).data_ptr()
    del pool
    assert all(segment["address"] != ptr for segment in torch.cuda.memory_snapshot())
    assert_spares_bystanders(second.replay)


def test_a_block_freed_during_a_capture_outlasts_an_empty_cache_and_a_shortage_in_it():
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    with torch.cuda.stream(stream):
        workspace = empty(4 * SIZE)
    limit_to(torch.cuda.memory_reserved() + SIZE)
    with torch.cuda.graph(graph, stream=stream):
        scribble(workspace)
        del workspace
        torch.cuda.empty_cache()
        pytest.raises(torch.OutOfMemoryError, empty, 2 * SIZE)
    torch.cuda.set_per_process_memory_fraction(1.0)
    assert_spares_bystanders(graph.replay)


@pytest.mark.parametrize("mode", [GLOBAL, THREAD_LOCAL, RELAXED])
def test_no_call_breaks_a_foreign_capture(mode):
    theirs, external = (torch.cuda.ExternalStream(new_raw_stream().value) for _ in range(2))
    target, side, pool = empty(MIB), torch.cuda.Stream(), torch.cuda.MemPool()
    limit_to(torch.cuda.memory_reserved() + 7 * SIZE)
    with torch.cuda.stream(side):
        stall(50)
        scribble(empty(4 * SIZE))
    graph = ForeignGraph(c_void_p(theirs.cuda_stream), mode)
    with torch.cuda.stream(theirs):
        scribble(target)
    with torch.cuda.use_mem_pool(pool):
        empty(SIZE)
    for user in (side, external, side):
        empty(4 * SIZE).record_stream(user)
    del pool
    torch.empty(MIB, pin_memory=True)
    torch.cuda.memory_stats()
    torch.cuda.memory_snapshot()
    torch.cuda.empty_cache()
    torch._C._host_emptyCache()
    graph.end(theirs)
    graph.replay(torch.cuda.current_stream())
    assert values(target) == {255}
    graph.reset()
    assert all(
        RUNTIME.cudaStreamDestroy(c_void_p(it.cuda_stream)) == 0 for it in (theirs, external)
    )


def test_foreign_captures_on_an_external_stream_share_its_warm_ups_memory():
    handle, graphs = new_raw_stream(), []
    stream = torch.cuda.ExternalStream(handle.value)
    limit_to(torch.cuda.memory_reserved() + 6 * SIZE)
    with torch.cuda.stream(stream):
        ptr = scribble(empty(4 * SIZE)).data_ptr()
        for _ in range(4):
            graphs.append(ForeignGraph(handle, GLOBAL))
            assert scribble(empty(4 * SIZE)).data_ptr() == ptr
            graphs[-1].end(stream)
    torch.cuda.set_per_process_memory_fraction(1.0)
    assert_spares_bystanders(lambda: [graph.replay(stream) for graph in graphs])
    for graph in graphs:
        graph.reset()
    assert RUNTIME.cudaStreamDestroy(handle) == 0


def test_a_pool_in_use_keeps_what_a_graph_names_after_its_stream_is_destroyed():
    pool, graph, handle = torch.cuda.MemPool(), torch.cuda.CUDAGraph(), new_raw_stream()
    with allocating(pool, handle):
        workspace = empty(SIZE)
    with torch.cuda.graph(graph):
        scribble(workspace)
    del workspace
    assert RUNTIME.cudaStreamDestroy(handle) == 0
    handle = new_raw_stream()
    with allocating(pool, handle):
        empty(512)
    torch.cuda.empty_cache()
    assert_spares_bystanders(graph.replay)
    assert RUNTIME.cudaStreamDestroy(handle) == 0


def test_graphs_of_one_pool_share_the_scratch_of_short_lived_branches():
    pool, graphs, handles = torch.cuda.graph_pool_handle(), [], set()
    base = torch.cuda.memory_reserved()
    for _ in range(10):
        handle = new_raw_stream()
        handles.add(handle.value)
        branch = torch.cuda.ExternalStream(handle.value)
        graphs.append(torch.cuda.CUDAGraph())
        with torch.cuda.graph(graphs[-1], pool=pool):
            main = torch.cuda.current_stream()
            branch.wait_stream(main)
            with torch.cuda.stream(branch):
                scribble(empty(SIZE))
            main.wait_stream(branch)
        assert RUNTIME.cudaStreamDestroy(handle) == 0
    assert torch.cuda.memory_reserved() - base <= len(handles) * SIZE + 4 * MIB
    assert_spares_bystanders(lambda: [graph.replay() for graph in graphs])


def test_a_capture_that_failed_on_another_thread_keeps_no_memory_from_this_one():
    assert finish(start("-m", "vramp", SCRIPTS / "failed_capture.py"))[0] == "served\n"
