"""Following a capture through conditional nodes, changes of its route, and failure."""

import ctypes
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest
import torch
from rig import MIB, RELEASE, RUNTIME, current_stream, empty, filled, scribble, since, values

pytestmark = pytest.mark.usefixtures("cuda")
SIZE = 8 * MIB
HOST_TO_DEVICE = 1


def disturb():
    """Has another thread allocate and trim. A trim must leave everything during a capture."""

    def allocate_and_trim():
        with torch.cuda.stream(torch.cuda.Stream()):
            empty(100 * MIB)
            reserved = torch.cuda.memory_reserved()
            torch.cuda.empty_cache()
            assert torch.cuda.memory_reserved() == reserved

    with ThreadPoolExecutor(1) as threads:
        threads.submit(allocate_and_trim).result()


def memory_returns():
    """It does not while vramp takes any capture to be open."""
    torch.cuda.empty_cache()
    reserved = torch.cuda.memory_reserved()
    empty(300 * MIB)
    torch.cuda.empty_cache()
    return torch.cuda.memory_reserved() <= reserved


def is_all_of(pool, *tensors):
    return torch._C._cuda_checkPoolLiveAllocations(0, pool, {it.data_ptr() for it in tensors})


def pinned(value):
    return torch.empty(MIB, dtype=torch.uint8, pin_memory=True).fill_(value)


def upload_by_pointer(source):
    """Queues a copy from pinned memory that PyTorch does not hear of."""
    target = empty(MIB)
    pointers = [ctypes.c_void_p(it.data_ptr()) for it in (target, source)]
    size = ctypes.c_size_t(MIB)
    assert RUNTIME.cudaMemcpyAsync(*pointers, size, HOST_TO_DEVICE, current_stream()) == 0
    return target


def overwrite_idle_pinned_memory():
    return [pinned(0) for _ in range(8)]


@pytest.fixture
def if_true():
    """Makes the context of a conditional node's body."""
    condition, pools = torch.tensor(True).cuda(), []

    @contextmanager
    def body(graph, pool):
        graph.begin_capture_to_if_node(condition)
        yield
        graph.end_capture_to_conditional_node()
        pools.append(pool)

    yield body
    # pytest holds on to `body`, and so would to the tensor.
    condition = None
    # Before 2.16, each node takes two references to its pool that PyTorch never gives back.
    for pool in pools * 2 if RELEASE < (2, 16) else []:
        torch._C._cuda_releasePool(0, pool)


@since(2, 12)
def test_a_capture_is_protected_and_routed_in_and_after_conditional_nodes(if_true):
    source, graph, pool = filled(SIZE, 1), torch.cuda.CUDAGraph(), torch.cuda.graph_pool_handle()
    with torch.cuda.graph(graph, pool=pool):
        before = source.clone()
        with if_true(graph, pool):
            disturb()
            with if_true(graph, pool):
                innermost = before.clone()
                disturb()
            inner = innermost.clone()
            disturb()
        disturb()
        after = inner.clone()
        disturb()
    assert is_all_of(pool, before, innermost, inner, after)
    assert memory_returns()
    source.copy_(filled(SIZE, 2))
    graph.replay()
    assert values(after) == {2}


def test_a_graph_keeps_pinned_memory_that_was_allocated_in_its_capture():
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        target = upload_by_pointer(pinned(7))
    _others = overwrite_idle_pinned_memory()
    graph.replay()
    assert values(target) == {7}


@since(2, 12)
def test_it_does_so_in_and_after_a_conditional_node(if_true):
    graph, pool = torch.cuda.CUDAGraph(), torch.cuda.graph_pool_handle()
    with torch.cuda.graph(graph, pool=pool):
        with if_true(graph, pool):
            inner = upload_by_pointer(pinned(7))
        after = upload_by_pointer(pinned(8))
    _others = overwrite_idle_pinned_memory()
    graph.replay()
    assert (values(inner), values(after)) == ({7}, {8})


@since(2, 11)
def test_such_memory_lasts_until_the_last_graph_of_the_pool_is_gone():
    def live_blocks():
        return torch.cuda.host_memory_stats()["active_requests.current"]

    first, second, before = torch.cuda.CUDAGraph(), torch.cuda.CUDAGraph(), live_blocks()
    with torch.cuda.graph(first):
        source = pinned(9)
        upload_by_pointer(source)
    with torch.cuda.graph(second, pool=first.pool()):
        target = upload_by_pointer(source)
    del source, first
    assert live_blocks() == before + 1
    torch.cuda.empty_cache()
    overwrite_idle_pinned_memory()
    second.replay()
    assert values(target) == {9}
    del second
    assert live_blocks() == before


def test_a_capture_stays_protected_while_a_script_ends_and_begins_its_route():
    source, graph, pool = filled(SIZE, 3), torch.cuda.CUDAGraph(), torch.cuda.graph_pool_handle()
    with torch.cuda.graph(graph, pool=pool):
        torch._C._cuda_endAllocateToPool(0, pool)
        disturb()
        torch._C._cuda_beginAllocateCurrentThreadToPool(0, pool)
        torch._C._cuda_releasePool(0, pool)
        output = source.clone()
        disturb()
    assert is_all_of(pool, output) and memory_returns()
    graph.replay()
    assert values(output) == {3}


def test_a_failed_capture_leaves_its_pool_with_the_users_that_it_had():
    source, pool, stream = filled(SIZE, 4), torch.cuda.graph_pool_handle(), torch.cuda.Stream()
    earlier, failed, later = (torch.cuda.CUDAGraph() for _ in range(3))
    with torch.cuda.graph(earlier, pool=pool, stream=stream):
        first = source.clone()
    with torch.cuda.stream(stream):
        failed.capture_begin(pool=pool)
        scribble(empty(SIZE))
        pytest.raises(RuntimeError, stream.synchronize)
        pytest.raises(RuntimeError, failed.capture_end)
    assert memory_returns()
    del failed
    if RELEASE == (2, 13):
        # This release ends the route, as if all were well, and keeps the reference.
        torch._C._cuda_releasePool(0, pool)
    with torch.cuda.graph(later, pool=pool, stream=stream):
        second = first.clone()
    earlier.replay()
    del earlier
    torch.cuda.empty_cache()
    later.replay()
    assert values(second) == {4} and is_all_of(pool, first, second)


def test_deleting_a_mem_pool_returns_its_memory_and_leaves_the_cache_alone():
    pool = torch.cuda.MemPool()
    empty(64 * MIB)
    reserved = torch.cuda.memory_reserved()
    with torch.cuda.use_mem_pool(pool):
        empty(SIZE)
    assert torch.cuda.memory_reserved() > reserved
    del pool
    assert torch.cuda.memory_reserved() == reserved
