"""Memory that several streams use."""

import contextlib
import ctypes
import threading
import time

import pytest
import torch
from rig import (
    MIB,
    RUNTIME,
    SCRIPTS,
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
from vramp import _library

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


def test_freed_memory_stays_with_its_stream_until_a_shortage():
    first, second = torch.cuda.Stream(), torch.cuda.Stream()
    base = torch.cuda.memory_reserved()
    with torch.cuda.stream(first):
        ptr = scribble(empty(200 * MIB)).data_ptr()
    for _ in range(3):
        torch.cuda.synchronize()
        with torch.cuda.stream(second):
            assert not overlap(scribble(empty(200 * MIB)), ptr, 200 * MIB)
    limit_to(base + 410 * MIB)
    assert values(scribble(empty(400 * MIB))[-MIB:]) == {255}


def test_a_shortage_takes_holes_that_lie_beside_another_streams_live_blocks():
    with torch.cuda.stream(torch.cuda.Stream()):
        blocks = [scribble(empty(2 * MIB)) for _ in range(12)]
    del blocks[::2]
    limit_to(torch.cuda.memory_reserved() + MIB)
    taken = [scribble(empty(2 * MIB)) for _ in range(6)]
    assert all(values(it) == {255} for it in taken + blocks)


def test_a_stuck_stream_holds_up_no_allocation_and_no_idle_empty_cache():
    stuck, *others = (torch.cuda.Stream() for _ in range(3))
    _kept = empty(1)
    with torch.cuda.stream(stuck):
        stall(1500)
    torch.cuda.empty_cache()
    for stream in others * 2:
        with torch.cuda.stream(stream):
            assert len([empty(128 * MIB) for _ in range(8)]) == 8
    assert not stuck.query()


def test_a_shortage_outlasts_a_slow_stream_and_warns_once():
    output, errors = finish(start("-m", "vramp", SCRIPTS / "straggler.py"))
    assert output == "served\n" and errors.count("vramp: has waited") == 1, errors


def test_a_refusal_with_nothing_to_reclaim_does_not_wait():
    stuck, _kept = torch.cuda.Stream(), empty(200 * MIB)
    limit_to(torch.cuda.memory_reserved() + MIB)
    with torch.cuda.stream(stuck):
        stall(1000)
    pytest.raises(torch.OutOfMemoryError, empty, 100 * MIB)
    with torch.cuda.use_mem_pool(torch.cuda.MemPool()):
        pytest.raises(torch.OutOfMemoryError, empty, 100 * MIB)
    assert not stuck.query()


@contextlib.contextmanager
def repeating(step, most):
    """Runs `step` on another thread meanwhile, and gives an event that is set if it runs out first."""
    is_over, has_run_out = threading.Event(), threading.Event()

    def repeat():
        for _ in range(most):
            if is_over.is_set():
                return
            step()
        has_run_out.set()

    thread = threading.Thread(target=repeat)
    thread.start()
    try:
        yield has_run_out
    finally:
        is_over.set()
        thread.join()


def test_empty_cache_does_not_wait_for_blocks_that_another_thread_frees_meanwhile():
    side, events = torch.cuda.Stream(), []

    def prefetch():
        with torch.cuda.stream(side):
            stall(10)
            events.append(side.record_event())
        empty(MIB).record_stream(side)
        if len(events) > 3:
            events[-3].synchronize()

    with repeating(prefetch, 500) as has_run_out:
        while len(events) < 5:
            time.sleep(0.001)
        # Through the C library, which lets go of the GIL.
        _library.check(_library.load().vramp_trim(0))
        assert not has_run_out.is_set()


def test_a_shortage_is_served_whichever_thread_sees_the_pending_block_finish():
    side = torch.cuda.Stream()
    limit_to(torch.cuda.memory_reserved() + 384 * MIB)
    with repeating(lambda: _library.usage(0), 1 << 30):
        for _ in range(30):
            bucket = empty(256 * MIB)
            with torch.cuda.stream(side):
                stall(5)
            bucket.record_stream(side)
            del bucket
    assert torch.cuda.memory_stats()["num_ooms"] == 0


def test_an_external_stream_keeps_the_blocks_that_were_live_at_an_empty_cache():
    handle = new_raw_stream()
    with torch.cuda.stream(torch.cuda.ExternalStream(handle.value)):
        tensor = empty(SIZE)
        torch.cuda.empty_cache()
        ptr = tensor.data_ptr()
        del tensor
        assert empty(SIZE).data_ptr() == ptr
    assert RUNTIME.cudaStreamDestroy(handle) == 0


def test_many_live_external_streams_keep_their_memory():
    handles, base = [new_raw_stream() for _ in range(100)], torch.cuda.memory_reserved()
    limit_to(base + 204 * MIB)
    for handle in handles * 2:
        with torch.cuda.stream(torch.cuda.ExternalStream(handle.value)):
            empty(512)
    assert torch.cuda.memory_stats()["num_device_free"] == 0
    assert all(RUNTIME.cudaStreamDestroy(handle) == 0 for handle in handles)


def test_a_refusal_calls_recorded_blocks_pending():
    side, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    limit_to(torch.cuda.memory_reserved() + 300 * MIB)
    with torch.cuda.graph(graph):
        main, passed = torch.cuda.current_stream(), scribble(empty(200 * MIB))
        side.wait_stream(main)
        with torch.cuda.stream(side):
            scribble(passed)
        passed.record_stream(side)
        del passed
        with pytest.raises(torch.OutOfMemoryError, match="0 B live.* 200.0 MiB pending"):
            empty(200 * MIB)
        main.wait_stream(side)


def test_with_reuse_finished_streams_that_take_turns_share_memory():
    output, _ = finish(start("-m", "vramp", SCRIPTS / "turns.py", VRAMP_CONF="reuse:finished"))
    assert output == "shared\nnot stuck\n"


def test_blocks_recorded_for_an_external_stream_are_reused_without_a_wait():
    handle, base = new_raw_stream(), torch.cuda.memory_reserved()
    external = torch.cuda.ExternalStream(handle.value)
    host_base = torch.cuda.host_memory_stats()["allocated_bytes.current"]
    for value in range(30):
        source = torch.empty(SIZE, dtype=torch.uint8, pin_memory=True).fill_(value)
        target = empty(SIZE)
        external.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(external):
            assert values(target.copy_(source, non_blocking=True)[-1:]) == {value}
        target.record_stream(external)
        del source, target
    assert torch.cuda.max_memory_reserved() - base <= 4 * SIZE
    assert torch.cuda.host_memory_stats()["allocated_bytes.current"] - host_base <= 4 * SIZE
    assert RUNTIME.cudaStreamDestroy(handle) == 0


def test_a_pools_block_of_an_external_stream_is_held_for_the_default_stream():
    handle, pool = new_raw_stream(), torch.cuda.MemPool()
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
