"""The context that is current on a thread: none, a green one or a separate one."""

import ctypes
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest
import torch
from rig import MIB, empty, scribble, values
from vramp import _library

pytestmark = pytest.mark.usefixtures("cuda")
SIZE = 16 * MIB
# Null, CU_STREAM_LEGACY and CU_STREAM_PER_THREAD.
DEFAULT_STREAMS = [0, 1, 2]
INVALID_ARGUMENT = 2


@pytest.fixture(scope="module")
def green():
    version = ctypes.c_int()
    assert driver().cuDriverGetVersion(ctypes.byref(version)) == 0
    if version.value < 12080 or not torch.cuda.green_contexts.SUPPORTED:
        pytest.skip("needs green contexts")
    return torch.cuda.green_contexts.GreenContext.create(num_sms=8, device_id=0)


def driver():
    return ctypes.CDLL("libcuda.so.1")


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


@pytest.mark.parametrize("call", [on_a_new_thread, lambda function: function()])
@pytest.mark.parametrize("kind", ["separate", pytest.param("green", marks=pytest.mark.gpu)])
def test_the_default_stream_of_another_context_is_refused(request, kind, call):
    green = request.getfixturevalue("green") if kind == "green" else None
    tensor, pinned = empty(SIZE), empty(MIB, "cpu").pin_memory()
    library, allocated = _library.load(), torch.cuda.memory_allocated()
    # A block that is at hand must not be given out either.
    empty(SIZE)

    def attempt():
        with inside(green) if green else separate_context():
            for use in [lambda: empty(SIZE), lambda: tensor.record_stream(default)]:
                pytest.raises(RuntimeError, use).match("primary context")
            for handle in map(ctypes.c_void_p, DEFAULT_STREAMS):
                assert not library.vramp_malloc(ctypes.c_size_t(SIZE), 0, handle)
                ptr = ctypes.c_void_p(pinned.data_ptr())
                assert library.vramp_host_record_stream(ptr, 0, handle) == INVALID_ARGUMENT

    default = torch.cuda.default_stream()
    call(attempt)
    assert torch.cuda.memory_allocated() == allocated
    assert values(scribble(empty(SIZE))) == {255}


@pytest.mark.gpu
def test_a_green_contexts_own_stream_is_refused(green):
    stream, tensor = green.Stream(), empty(SIZE)
    with pytest.raises(RuntimeError, match="primary context"), torch.cuda.stream(stream):
        empty(SIZE)
    with pytest.raises(RuntimeError, match="primary context"):
        tensor.record_stream(stream)
    assert values(scribble(tensor)) == {255}
