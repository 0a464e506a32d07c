"""The context that is current on a thread: none, a green one or a separate one."""

import ctypes
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest
import torch
from rig import (
    MIB,
    RUNTIME,
    current_stream,
    driver,
    empty,
    filled,
    overlap,
    scribble,
    stall,
    values,
)

pytestmark = pytest.mark.usefixtures("cuda")
SIZE = 16 * MIB


@pytest.fixture(scope="module")
def green():
    version = ctypes.c_int()
    assert driver().cuDriverGetVersion(ctypes.byref(version)) == 0
    if version.value < 12080 or not torch.cuda.green_contexts.SUPPORTED:
        pytest.skip("needs green contexts")
    return torch.cuda.green_contexts.GreenContext.create(num_sms=8, device_id=0)


@contextmanager
def inside(green):
    green.set_context()
    try:
        yield
    finally:
        green.pop_context()


@contextmanager
def separate_context():
    context = ctypes.c_void_p()
    assert driver().cuCtxCreate_v2(ctypes.byref(context), 0, 0) == 0
    try:
        yield
    finally:
        assert driver().cuCtxDestroy_v2(context) == 0


def current_context():
    context = ctypes.c_void_p()
    assert driver().cuCtxGetCurrent(ctypes.byref(context)) == 0
    return context.value


def on_a_new_thread(function):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function).result()


def contexts_around_a_tensor():
    before = current_context()
    empty(SIZE)
    return before, current_context()


def test_a_threads_first_tensor_makes_the_primary_context_current():
    empty(SIZE)
    assert on_a_new_thread(contexts_around_a_tensor) == (None, current_context())
    assert current_context()


@pytest.fixture(params=["separate", pytest.param("green", marks=pytest.mark.gpu)])
def other_context(request):
    if request.param == "green":
        return lambda: inside(request.getfixturevalue("green"))
    return separate_context


@pytest.mark.parametrize("call", [on_a_new_thread, lambda function: function()])
def test_another_contexts_default_stream_has_memory_of_its_own(other_context, call):
    idle = empty(SIZE).data_ptr()

    def use():
        with other_context():
            context, tensor = current_context(), filled(SIZE, 1)
            assert values(tensor) == {1} and not overlap(tensor, idle, SIZE)
            address = tensor.data_ptr()
            del tensor
            assert empty(SIZE).data_ptr() == address and current_context() == context

    call(use)
    assert empty(SIZE).data_ptr() == idle


def test_a_trim_waits_for_work_in_another_context(other_context):
    with other_context():
        source = filled(SIZE, 2)
        stall()
        copy = source.clone()
        del source
        empty(8 * SIZE)
        torch.cuda.empty_cache()
        assert RUNTIME.cudaStreamQuery(current_stream()) == 0 and values(copy) == {2}


def test_blocks_wait_for_a_recorded_stream_of_another_context_and_are_then_reused(other_context):
    def pinned():
        return torch.empty(SIZE, dtype=torch.uint8, pin_memory=True)

    with other_context():
        target, addresses = empty(SIZE), set()
        for value in range(3, 9):
            source = pinned().fill_(value)
            addresses.add(source.data_ptr())
            stall(50)
            target.copy_(source, non_blocking=True)
            del source
            pinned().fill_(0)
            assert values(target) == {value}
        assert len(addresses) <= 3


@pytest.mark.gpu
def test_a_green_contexts_own_stream_allocates_is_recorded_and_is_captured(green):
    stream, tensor, graph = green.Stream(), filled(SIZE, 9), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        stall()
        copy = tensor.clone()
    tensor.record_stream(stream)
    del tensor
    scribble(empty(SIZE))
    with torch.cuda.graph(graph, stream=stream):
        output = copy + 1
    graph.replay()
    assert values(output) == {10}
