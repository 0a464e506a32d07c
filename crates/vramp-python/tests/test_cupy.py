"""CuPy beside PyTorch. It has a CUDA runtime of its own, so the simulator cannot run it."""

import pytest
import torch
import vramp
from rig import MIB, empty, finish, limit_to, overlap, stall, start

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("cuda")]


@pytest.fixture
def cupy():
    cupy = pytest.importorskip("cupy")
    vramp.cupy.install()
    return cupy


def test_it_shares_one_cache_and_one_limit_with_pytorch(cupy):
    base = torch.cuda.memory_allocated()
    limit_to(torch.cuda.memory_reserved() + 256 * MIB)
    array = cupy.zeros(200 * MIB, "u1")
    assert torch.cuda.memory_allocated() == base + 200 * MIB
    pytest.raises(torch.OutOfMemoryError, empty, 100 * MIB)
    ptr = array.data.ptr
    del array
    tensor = empty(200 * MIB)
    assert tensor.data_ptr() == ptr
    with pytest.raises(cupy.cuda.memory.OutOfMemoryError, match="vramp: out of memory"):
        cupy.empty(100 * MIB, "u1")
    assert cupy.empty(0).size == 0


def test_its_default_pool_speaks_for_the_cache(cupy):
    pool, array = cupy.get_default_memory_pool(), cupy.empty(100 * MIB, "u1")
    assert pool.used_bytes() == torch.cuda.memory_allocated() >= 100 * MIB
    del array
    assert pool.total_bytes() == torch.cuda.memory_reserved() and pool.free_bytes() >= 100 * MIB
    pool.free_all_blocks()
    assert pool.free_bytes() < 100 * MIB
    pool.set_limit(size=pool.total_bytes() + 64 * MIB)
    pytest.raises(torch.OutOfMemoryError, empty, 200 * MIB)
    pool.set_limit(size=0)
    assert (len(empty(200 * MIB)), pool.get_limit()) == (200 * MIB, 0)


def test_a_block_stays_with_its_stream_while_that_is_busy_even_if_it_is_destroyed(cupy):
    stream = cupy.cuda.Stream(non_blocking=True)
    with stream:
        with torch.cuda.stream(torch.cuda.ExternalStream(stream.ptr)):
            stall()
        ptr = cupy.zeros(16 * MIB, "u1").data.ptr
        assert cupy.zeros(16 * MIB, "u1").data.ptr == ptr
    del stream
    assert not overlap(empty(16 * MIB), ptr, 16 * MIB)


def test_a_stream_for_each_request_does_not_grow_the_cache(cupy):
    base, results = torch.cuda.memory_reserved(), []
    for value in range(50):
        with cupy.cuda.Stream(non_blocking=True) as stream:
            with torch.cuda.stream(torch.cuda.ExternalStream(stream.ptr)):
                stall(2)
            results.append(cupy.full(32 * MIB, value, "u1").min())
        del stream
        if value % 3 == 0:
            torch.cuda.synchronize()
    torch.cuda.synchronize()
    assert [int(it) for it in results] == list(range(50))
    assert torch.cuda.max_memory_reserved() - base < 200 * MIB


def test_a_capture_that_nobody_announced_keeps_its_scratch(cupy):
    source, stream = cupy.arange(MIB, dtype="f4"), cupy.cuda.Stream(non_blocking=True)
    expected = (source * 2 + 1).get()
    with stream:
        stream.begin_capture()
        output = source * 2 + 1
        graph = stream.end_capture()
        torch.cuda.empty_cache()
        bystander = cupy.zeros_like(source)
        graph.launch()
        assert (output.get() == expected).all() and not bystander.get().any()


def test_what_is_unsupported_raises(cupy):
    with pytest.raises(NotImplementedError):
        cupy.get_default_memory_pool().n_free_blocks()
    installs = start("-c", "import vramp; vramp.cupy.install()", CUPY_GPU_MEMORY_LIMIT="50%")
    assert "does not support CUPY_GPU_MEMORY_LIMIT" in finish(installs, status=1)[1]
