"""Pinned memory in snapshots, and HostMemPool."""

import threading
import time

import pytest
import torch
from rig import MIB, since, values

pytestmark = pytest.mark.usefixtures("cuda")


def pinned(size):
    return torch.empty(size, dtype=torch.uint8, pin_memory=True)


def host_segments():
    return {it["address"]: it for it in torch.cuda.memory._snapshot()["host_segments"]}


def pool_of(tensor):
    return host_segments()[tensor.data_ptr()]["segment_pool_id"]


@pytest.fixture
def host_history():
    options = {"stacks": "python", "clear_history": True, "record_pinned_host_memory": True}
    torch.cuda.memory._record_memory_history(**options)


@since(2, 14)
@pytest.mark.usefixtures("host_history")
def test_a_snapshot_has_live_pinned_blocks_and_their_history():
    kept, freed = pinned(3 * MIB), pinned(5 * MIB).data_ptr()
    segments = host_segments()
    (block,) = segments[kept.data_ptr()]["blocks"]
    assert (block["state"], block["size"]) == ("active_allocated", 3 * MIB)
    assert block["frames"][0]["name"] == "pinned" and freed not in segments
    trace = [it for it in torch.cuda.memory._snapshot()["host_traces"] if it["addr"] == freed]
    actions = ["segment_alloc", "alloc", "free_requested", "free_completed", "segment_free"]
    assert [(it["action"], it["size"]) for it in trace] == [(it, 5 * MIB) for it in actions]


@since(2, 14)
def test_the_pinned_history_keeps_its_latest_entries_and_only_when_asked():
    torch.cuda.memory._record_memory_history(clear_history=True)
    unrecorded = pinned(100)
    torch.cuda.memory._record_memory_history(record_pinned_host_memory=True, max_entries=3)
    assert not any(
        it["addr"] == unrecorded.data_ptr() for it in torch.cuda.memory._snapshot()["host_traces"]
    )
    _kept = [pinned(size) for size in (1, 2, 3)]
    assert [it["size"] for it in torch.cuda.memory._snapshot()["host_traces"]] == [2, 3, 3]


@since(2, 14)
@pytest.mark.usefixtures("host_history")
def test_memory_that_a_script_pins_itself_is_in_the_snapshot():
    tensor = torch.empty(MIB, dtype=torch.uint8)
    assert int(torch.cuda.cudart().cudaHostRegister(tensor.data_ptr(), MIB, 0)) == 0
    assert host_segments()[tensor.data_ptr()]["total_size"] == MIB
    assert int(torch.cuda.cudart().cudaHostUnregister(tensor.data_ptr())) == 0
    assert tensor.data_ptr() not in host_segments()


@since(2, 16)
@pytest.mark.usefixtures("host_history")
def test_host_pools_nest_and_serve_only_the_thread_that_entered_them():
    outer, inner, elsewhere = torch.cuda.HostMemPool(), torch.cuda.HostMemPool(), []
    with torch.cuda.use_mem_pool(outer):
        with torch.cuda.use_mem_pool(inner):
            first = pinned(MIB)
            assert (outer.use_count(), inner.use_count()) == (2, 2)
            with pytest.raises(RuntimeError, match="entered last"):
                torch._C._host_endAllocateCurrentThreadToPool(outer.id)
        second = pinned(MIB)
        thread = threading.Thread(target=lambda: elsewhere.append(pinned(MIB)))
        thread.start()
        thread.join()
    tensors = [first, second, *elsewhere, pinned(MIB)]
    assert list(map(pool_of, tensors)) == [inner.id, outer.id, (0, 0), (0, 0)]
    assert (outer.use_count(), inner.use_count()) == (1, 1)
    gone = inner.id
    del inner
    assert first.is_pinned() and values(first.fill_(5).cuda()) == {5}
    with pytest.raises(RuntimeError, match="there is no HostMemPool"):
        torch._C._host_beginAllocateCurrentThreadToPool(gone)


@since(2, 16)
def test_a_graph_is_a_user_of_the_host_pool_entered_in_its_capture():
    pool, graph = torch.cuda.HostMemPool(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph), torch.cuda.use_mem_pool(pool):
        target = pinned(MIB).fill_(6).cuda(non_blocking=True)
    assert pool.use_count() == 2
    with torch.cuda.use_mem_pool(pool):
        _other = pinned(MIB).fill_(0)
    graph.replay()
    assert values(target) == {6}
    graph.reset()
    assert pool.use_count() == 1


@since(2, 16)
def test_a_thread_that_exits_inside_a_host_pool_stops_being_its_user():
    pool, counts = torch.cuda.HostMemPool(), []

    def enter():
        torch._C._host_beginAllocateCurrentThreadToPool(pool.id)
        counts.append(pool.use_count())

    thread = threading.Thread(target=enter)
    thread.start()
    thread.join()
    # Python's join returns before the thread has run its C++ destructors.
    assert counts == [2] and any(pool.use_count() == 1 or time.sleep(0.01) for _ in range(500))
