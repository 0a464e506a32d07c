"""What the device allocator's interface has gained since PyTorch 2.10."""

import warnings
from ctypes import c_void_p

import pytest
import torch
from differential.generator import RELAXED
from differential.player import ForeignGraph
from rig import MIB, empty, filled, limit_to, new_raw_stream, scribble, since, stall, values
from torch.cuda import memory
from vramp import _library

pytestmark = pytest.mark.usefixtures("cuda")
SIZE = 8 * MIB
POOL_KINDS = ("small_pool", "large_pool")


@pytest.fixture
def configure():
    yield torch._C._accelerator_setAllocatorSettings
    torch._C._accelerator_setAllocatorSettings("")


@since(2, 12)
def test_a_request_beyond_the_fraction_counts_as_a_rejection_if_the_settings_say_so(configure):
    def counts():
        stats = torch.cuda.memory_stats()
        return stats["num_oom_rejections"], stats["num_ooms"], len(seen)

    seen = []
    torch._C._cuda_attach_out_of_memory_observer(lambda *arguments: seen.append(arguments))
    limit_to(torch.cuda.memory_reserved() + 100 * MIB)
    for setting, expected in [(True, (1, 0, 0)), (False, (1, 1, 1))]:
        configure(f"throw_on_cudamalloc_oom:{setting}")
        with pytest.raises(torch.OutOfMemoryError, match="CUDA out of memory"):
            empty(200 * MIB)
        assert counts() == expected
    torch.cuda.reset_accumulated_memory_stats()
    assert counts() == (0, 0, 1)


@pytest.mark.parametrize(
    ("setting", "warns"),
    [
        pytest.param("pinned_free_catch_all:True", False, marks=since(2, 12)),
        pytest.param("pinned_max_round_threshold_mb:4096", False, marks=since(2, 13)),
        pytest.param("pinned_max_cached_size_mb:4096", True, marks=since(2, 13)),
        pytest.param("expandable_segments_reserve:0.5", True, marks=since(2, 15)),
        pytest.param("expandable_segments_reserve_by_class:[a:0.5]", True, marks=since(2, 15)),
    ],
)
def test_a_newer_key_warns_if_it_has_no_effect(configure, setting, warns):
    configure(setting)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        empty(300 * MIB)
    assert ["no effect under vramp" in str(it.message) for it in caught] == [True] * warns


@since(2, 12)
def test_a_live_block_has_the_stack_of_its_allocation():
    memory._record_memory_history(stacks="python")
    tensor, side = empty(SIZE), torch.cuda.Stream()
    ptr = tensor.data_ptr()
    assert memory._allocation_traceback(ptr)[0]["name"] == "empty"
    assert memory._allocation_traceback(ptr + 512) is None
    with torch.cuda.stream(side):
        stall(50)
    tensor.record_stream(side)
    del tensor
    assert memory._allocation_traceback(ptr) is None


def test_entries_of_the_history_carry_the_threads_metadata():
    memory._record_memory_history()
    memory._set_memory_metadata("step 1")
    tensor = empty(700)
    assert memory._get_memory_metadata() == "step 1"
    memory._set_memory_metadata("")
    del tensor
    trace = [it for it in memory._snapshot()["device_traces"][0] if it["size"] == 700]
    assert [it["user_metadata"] for it in trace] == ["step 1", "", ""]


@since(2, 14)
def test_an_annotation_is_an_entry_for_the_tensors_block():
    assert torch._C._cuda_memoryMetadataSupported()
    tensor = empty(700)
    memory._record_memory_history(stacks="python")
    memory._annotate_tensor(tensor[100:], "saved")
    (entry,) = memory._snapshot()["device_traces"][0]
    fields = [entry[key] for key in ("action", "addr", "size", "user_metadata")]
    assert fields == ["annotate", tensor.data_ptr(), 700, "saved"]
    assert entry["frames"][0]["name"] == "_annotate_tensor"
    with pytest.raises(RuntimeError, match="no live allocation"):
        torch._C._cuda_annotateMemory(tensor.data_ptr() + 4, "inside")


@since(2, 13)
def test_each_pools_reserved_bytes_follow_its_segments_and_outlast_it():
    def reserved(pool_id):
        return torch.cuda.memory_stats_as_nested_dict()["reserved_bytes_by_private_pools"][pool_id]

    pools = [torch.cuda.MemPool(), torch.cuda.MemPool()]
    for pool, sizes in zip(pools, [[100], [100, 50 * MIB]]):
        with torch.cuda.use_mem_pool(pool):
            list(map(empty, sizes))
    totals = [sum(it["total_size"] for it in pool.snapshot()) for pool in pools]
    ids = [pool.id for pool in pools]
    assert [reserved(it)["all"]["current"] for it in ids] == totals
    small, large = ([reserved(it)[kind]["current"] for it in ids] for kind in POOL_KINDS)
    assert small == [totals[0]] * 2 and large == [0, totals[1] - totals[0]]

    del pool, pools
    torch.cuda.empty_cache()
    total = totals[1]
    assert reserved(ids[1])["all"] == {
        "current": 0,
        "peak": total,
        "allocated": total,
        "freed": total,
    }
    torch.cuda.reset_peak_memory_stats()
    torch.cuda.reset_accumulated_memory_stats()
    assert set(reserved(ids[1])["all"].values()) == {0}


@since(2, 13)
def test_a_capture_by_another_library_adds_no_pool_to_the_statistics():
    def listed():
        return set(torch.cuda.memory_stats_as_nested_dict()["reserved_bytes_by_private_pools"])

    _pool, before = torch.cuda.MemPool(), listed()
    external = torch.cuda.ExternalStream(new_raw_stream().value)
    with torch.cuda.stream(external):
        graph = ForeignGraph(c_void_p(external.cuda_stream), RELAXED)
        # As CuPy allocates, which gives the capture a pool.
        library = _library.load()
        library.vramp_delete(library.vramp_malloc(SIZE, 0, external.cuda_stream))
        scribble(empty(SIZE))
        graph.end(external)
    assert any(it["segment_pool_id"] != (0, 0) for it in torch.cuda.memory_snapshot())
    assert listed() == before
    graph.reset()


@since(2, 16)
def test_a_lazy_clone_shares_its_block_and_is_copied_in_the_order_of_its_stream():
    with torch.cuda.stream(torch.cuda.Stream()):
        source = filled(SIZE, 1)
        stall()
        scribble(source)
        allocated = torch.cuda.memory_allocated()
        clone = source._lazy_clone()
        assert torch.cuda.memory_allocated() == allocated
        # Asking for a pointer that may be written through makes the copy.
        assert clone.data_ptr() != source.data_ptr()
        assert values(clone) == {255}


@since(2, 16)
def test_a_lazy_clone_in_a_capture_is_copied_at_each_replay():
    source, graph = filled(SIZE, 1), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        scratch = source.clone()
        clone = scratch._lazy_clone()
        scribble(scratch)
    source.copy_(filled(SIZE, 2))
    graph.replay()
    assert (values(clone), values(scratch)) == ({2}, {255})
