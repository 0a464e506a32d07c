"""The context that is current on a thread, and green contexts."""

import ctypes
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest
import torch
from rig import MIB, empty, filled, overlap, scribble, stall, values

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("cuda")]
SIZE = 16 * MIB


@pytest.fixture(scope="module")
def green():
    return torch.cuda.green_contexts.GreenContext.create(num_sms=8, device_id=0)


@contextmanager
def inside(green):
    green.set_context()
    try:
        yield
    finally:
        green.pop_context()


def current_context():
    context = ctypes.c_void_p()
    assert ctypes.CDLL("libcuda.so.1").cuCtxGetCurrent(ctypes.byref(context)) == 0
    return context.value


def on_a_new_thread(function):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function).result()


def contexts_around_a_tensor():
    before = current_context()
    empty(SIZE)
    return before, current_context()


def test_a_threads_first_tensor_makes_the_primary_context_current():
    assert on_a_new_thread(contexts_around_a_tensor) == (None, current_context())


def test_a_threads_first_tensor_leaves_a_green_context_current(green):
    def allocate():
        with inside(green):
            return contexts_around_a_tensor()

    before, after = on_a_new_thread(allocate)
    assert before == after != current_context()


@pytest.mark.parametrize("taker", ["another stream", "empty_cache"])
def test_a_block_freed_in_a_green_context_outlasts_its_work(green, taker):
    side, copy = torch.cuda.Stream(), empty(SIZE)
    with inside(green):
        source = filled(SIZE, 1)
        stall()
        copy.copy_(source)
        ptr = source.data_ptr()
        del source
        if taker == "empty_cache":
            torch.cuda.empty_cache()
        else:
            with torch.cuda.stream(side):
                assert not overlap(scribble(empty(SIZE)), ptr, SIZE)
    assert values(copy) == {1}


def test_a_green_contexts_own_stream_is_refused(green):
    stream, tensor = green.Stream(), empty(SIZE)
    with pytest.raises(RuntimeError, match="primary context"), torch.cuda.stream(stream):
        empty(SIZE)
    with pytest.raises(RuntimeError, match="primary context"):
        tensor.record_stream(stream)
    assert values(scribble(tensor)) == {255}
