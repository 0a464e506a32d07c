"""Allocating, its statistics, and running out."""

import pytest
import torch
from rig import MIB, empty, filled, limit_to, values
from vramp import _library

pytestmark = pytest.mark.usefixtures("cuda")


def test_tensors_come_from_vramp_and_keep_their_data():
    assert torch.cuda.get_allocator_backend() == "vramp"
    tensors = [filled(size, size % 251) for size in (1, 513, MIB + 1, 5 * MIB + 3)]
    assert [values(it.clone()) for it in tensors] == [{len(it) % 251} for it in tensors]
    assert all(it.data_ptr() % 512 == 0 for it in tensors)
    assert empty(0).data_ptr() == 0


def test_statistics_follow_each_block_and_reset():
    base = torch.cuda.memory_allocated()
    small, large = empty(1000), empty(40 * MIB)
    assert torch.cuda.memory_allocated() == base + 1024 + 40 * MIB
    del large
    stats = torch.cuda.memory_stats()
    assert stats["requested_bytes.small_pool.allocated"] == len(small)
    assert stats["allocated_bytes.large_pool.freed"] == 40 * MIB
    assert (stats["allocation.all.allocated"], stats["allocation.all.freed"]) == (2, 1)
    assert torch.cuda.max_memory_allocated() == base + 1024 + 40 * MIB
    assert torch.accelerator.memory_allocated() == base + 1024
    assert "Allocated memory" in torch.cuda.memory_summary()

    reserved = torch.cuda.memory_reserved()
    torch.cuda.empty_cache()
    assert torch.cuda.memory_reserved() <= reserved - 40 * MIB
    assert torch.cuda.max_memory_reserved() == reserved
    torch.cuda.reset_peak_memory_stats()
    assert torch.cuda.max_memory_allocated() == base + 1024
    assert torch.cuda.max_memory_reserved() == torch.cuda.memory_reserved()


def test_running_out_raises_tells_observers_and_can_be_recovered_from():
    seen = []
    torch._C._cuda_attach_out_of_memory_observer(lambda _, size, *rest: seen.append(size))
    limit_to(torch.cuda.memory_reserved() + 256 * MIB)
    held = empty(200 * MIB)
    with pytest.raises(torch.OutOfMemoryError, match="CUDA out of memory. Tried to allocate 100"):
        empty(100 * MIB)
    with pytest.raises(torch.OutOfMemoryError):
        empty(1 << 62)
    assert seen == [100 * MIB, 1 << 62]
    assert torch.cuda.memory_stats()["num_ooms"] == 2
    del held
    assert len(empty(250 * MIB)) == 250 * MIB
    assert torch.cuda.get_per_process_memory_fraction() < 1
    torch.cuda.set_per_process_memory_fraction(1.0)
    assert len(empty(1024 * MIB)) == 1024 * MIB


def test_scattered_holes_serve_a_request_that_none_of_them_holds():
    limit_to(torch.cuda.memory_reserved() + 1040 * MIB)
    blocks = [empty(64 * MIB) for _ in range(16)]
    del blocks[::2]
    joined = empty(500 * MIB)
    joined[-MIB:].copy_(filled(MIB + 1, 7)[:MIB])
    assert values(joined[-MIB:]) == {7}


def test_raw_pointers_are_freed_once():
    ptr = torch.cuda.caching_allocator_alloc(4096)
    torch.cuda.caching_allocator_delete(ptr)
    with pytest.raises(RuntimeError, match="not a live block"):
        torch.cuda.caching_allocator_delete(ptr)


def test_the_profiler_sees_allocations():
    activities = [torch.profiler.ProfilerActivity.CPU]
    with torch.profiler.profile(activities=activities, profile_memory=True) as profile:
        empty(3 * MIB)
    assert {3 * MIB, -3 * MIB} <= {event.device_memory_usage for event in profile.events()}


def test_a_peer_reads_memory_from_before_and_after_it_was_let_in():
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    for value in (1, 2):
        source = empty(64 * MIB * value, "cuda:1")[-MIB:]
        source.copy_(filled(MIB, value))
        assert values(source.to("cuda:0")) == {value}


def test_the_package_reads_the_same_figures_for_cupy():
    _kept, _ = empty(3 * MIB), len(empty(50 * MIB))
    assert _library.usage(0) == (torch.cuda.memory_allocated(), torch.cuda.memory_reserved())
