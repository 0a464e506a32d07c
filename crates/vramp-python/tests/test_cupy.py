"""CuPy beside PyTorch. It has a CUDA runtime of its own, so the simulator cannot run it."""

import gc
import io
import json
import sys
import threading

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


@pytest.fixture
def recorder(cupy):
    """A hook that notes each call as a name and its arguments, and raises in `fails_in`."""

    def method(name):
        def note(self, **arguments):
            self.calls.append((name, arguments))
            if name == self.fails_in:
                raise LookupError(name)

        return note

    names = [f"{it}_{at}process" for it in ("malloc", "alloc", "free") for at in ("pre", "post")]
    members = {"calls": [], "fails_in": None} | {name: method(name) for name in names}
    return type("Recorder", (cupy.cuda.MemoryHook,), members)()


def run_with_limit(limit, program):
    """The output of a new process, since CuPy reads its variable only once."""
    prelude = "import cupy, vramp\nvramp.cupy.install()\npool = cupy.get_default_memory_pool()\n"
    return finish(start("-c", prelude + program, CUPY_GPU_MEMORY_LIMIT=limit))[0]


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


def test_a_view_that_dies_in_a_reference_cycle_frees_its_block(cupy):
    gc.collect()
    base, cycle = torch.cuda.memory_allocated(), [cupy.empty(4 * MIB, "u1")[1:]]
    cycle.append(cycle)
    del cycle
    gc.collect()
    assert torch.cuda.memory_allocated() == base


def test_its_default_pool_is_a_memory_pool_with_no_method_left_to_cupys_own(cupy):
    pool = cupy.get_default_memory_pool()
    assert isinstance(pool, cupy.cuda.MemoryPool) and cupy.cuda.get_allocator() == pool.malloc
    methods = {name for name in vars(cupy.cuda.MemoryPool) if not name.startswith("_")}
    assert methods - set(vars(type(pool))) <= {"free_all_free"}


def test_cupys_compiled_code_reaches_the_cache_through_the_pool(cupy):
    pool = cupy.get_default_memory_pool()
    cupy.empty(100 * MIB, "u1")
    assert pool.free_bytes() >= 100 * MIB
    # This one is inherited, and calls `free_all_blocks` from Cython.
    with pytest.warns(DeprecationWarning):
        pool.free_all_free()
    assert pool.free_bytes() < 100 * MIB


def test_it_counts_the_idle_blocks_that_pytorchs_snapshot_shows(cupy):
    def in_snapshot():
        blocks = (it for segment in torch.cuda.memory_snapshot() for it in segment["blocks"])
        return sum(it["state"] == "inactive" for it in blocks)

    pool, arrays = cupy.get_default_memory_pool(), [cupy.empty(4 * MIB, "u1") for _ in range(5)]
    before = pool.n_free_blocks()
    assert before == in_snapshot()
    # Each lies between two that stay.
    del arrays[1::2]
    assert pool.n_free_blocks() == in_snapshot() == before + 2
    del arrays
    pool.free_all_blocks()
    assert pool.n_free_blocks() == in_snapshot() <= before


@pytest.mark.parametrize("unit", ["bytes", "percent"])
def test_the_limit_variable_holds_until_set_limit_replaces_it(cupy, unit):
    total = torch.cuda.mem_get_info()[1]
    limit = str(256 * MIB) if unit == "bytes" else f"{100 * 256 * MIB / total}%"
    program = """
cupy.empty(100 << 20, "u1")
try:
    cupy.empty(300 << 20, "u1")
except cupy.cuda.memory.OutOfMemoryError:
    print("refused at", round(pool.get_limit() / 2**20))
pool.set_limit(size=0)
print(cupy.empty(300 << 20, "u1").size >> 20, pool.get_limit())
"""
    assert run_with_limit(limit, program) == "refused at 256\n300 0\n"


@pytest.mark.parametrize("limit", ["1GiB", "150%", "-1"])
def test_a_wrong_limit_variable_is_named_at_each_use(cupy, limit):
    program = """
for use in [lambda: cupy.empty(1), lambda: cupy.empty(1), pool.get_limit, pool.set_limit]:
    try:
        use()
    except ValueError as error:
        print(error)
"""
    expected = "a number of bytes, or a percentage from 0% to 100%"
    message = f"CUPY_GPU_MEMORY_LIMIT must be {expected}, not '{limit}'\n"
    assert run_with_limit(limit, program) == 4 * message


def test_a_hook_sees_a_hit_and_its_free_with_cupys_arguments(cupy, recorder):
    cupy.cuda.alloc(1000)
    with recorder:
        pointer = cupy.cuda.alloc(1000)
        block = {"mem_ptr": pointer.ptr, "pmem_id": id(pointer.mem)}
        del pointer
    cupy.cuda.alloc(1000)
    rounded = {"device_id": 0, "mem_size": 1024}
    assert recorder.calls == [
        ("malloc_preprocess", {**rounded, "size": 1000}),
        ("malloc_postprocess", {**rounded, "size": 1000, **block}),
        ("free_preprocess", {**rounded, **block}),
        ("free_postprocess", {**rounded, **block}),
    ]


def test_a_hook_sees_the_cache_grow(cupy, recorder):
    base = torch.cuda.memory_reserved()
    with recorder:
        array = cupy.empty(100 * MIB, "u1")
    growth = {"device_id": 0, "mem_size": torch.cuda.memory_reserved() - base}
    assert recorder.calls[1:-1] == [
        ("alloc_preprocess", growth),
        ("alloc_postprocess", {**growth, "mem_ptr": array.data.ptr}),
    ]


def test_a_hook_sees_the_free_of_an_older_array(cupy, recorder):
    # An earlier block at the same address, whose `pmem_id` must not be reported again.
    with recorder:
        array = cupy.empty(1000, "u1")
    del array
    recorder.calls.clear()
    array = cupy.empty(1000, "u1")
    block = {"mem_size": 1024, "mem_ptr": array.data.ptr, "pmem_id": array.data.ptr}
    with recorder:
        del array
    assert recorder.calls == [
        (name, {"device_id": 0, **block}) for name in ("free_preprocess", "free_postprocess")
    ]


def test_a_hook_sees_a_refusal_as_a_null_pointer(cupy, recorder):
    limit_to(torch.cuda.memory_reserved() + 64 * MIB)
    with recorder, pytest.raises(cupy.cuda.memory.OutOfMemoryError):
        cupy.empty(200 * MIB, "u1")
    request = {"device_id": 0, "size": 200 * MIB, "mem_size": 200 * MIB}
    assert recorder.calls == [
        ("malloc_preprocess", request),
        ("malloc_postprocess", {**request, "mem_ptr": 0, "pmem_id": 0}),
    ]


def test_a_hook_sees_neither_tensors_nor_other_threads(cupy, recorder):
    sizes = []
    with recorder:
        empty(MIB)
        thread = threading.Thread(target=lambda: sizes.append(cupy.empty(MIB, "u1").size))
        thread.start()
        thread.join()
    assert (sizes, recorder.calls) == ([MIB], [])


def test_a_hook_does_not_break_a_capture(cupy, recorder):
    stream = cupy.cuda.Stream(non_blocking=True)
    with stream:
        stream.begin_capture()
        try:
            with recorder:
                array = cupy.zeros(MIB, "u1")
        finally:
            graph = stream.end_capture()
        array.data.memset_async(255, MIB)
        graph.launch()
        assert not array.get().any()
    assert recorder.calls[-1][1]["mem_ptr"] == array.data.ptr


@pytest.mark.parametrize(
    "method", ["malloc_preprocess", "alloc_preprocess", "alloc_postprocess", "malloc_postprocess"]
)
def test_a_hook_that_raises_in_an_allocation_loses_no_memory(cupy, recorder, method):
    base, recorder.fails_in = torch.cuda.memory_allocated(), method
    with recorder, pytest.raises(LookupError) as raised:
        cupy.empty(100 * MIB, "u1")
    assert (raised.value.args, torch.cuda.memory_allocated()) == ((method,), base)


@pytest.mark.parametrize("method", ["free_preprocess", "free_postprocess"])
def test_a_hook_that_raises_in_a_free_loses_no_memory(cupy, recorder, method, monkeypatch):
    base, recorder.fails_in, errors = torch.cuda.memory_allocated(), method, []
    # Python can only report an error that is raised in a destructor.
    monkeypatch.setattr(sys, "unraisablehook", lambda it: errors.append(it.exc_value.args))
    with recorder:
        cupy.empty(4 * MIB, "u1")
    assert (errors, torch.cuda.memory_allocated()) == ([(method,)], base)


def test_cupys_debug_print_hook_prints_each_step(cupy):
    from cupy.cuda.memory_hooks import DebugPrintHook

    with DebugPrintHook(file=(text := io.StringIO())):
        ptr = cupy.empty(100 * MIB, "u1").data.ptr
    lines = [json.loads(line) for line in text.getvalue().splitlines()]
    steps = [(line["hook"], line["mem_ptr"]) for line in lines]
    assert steps == [("alloc", ptr), ("malloc", ptr), ("free", ptr)]


def test_cupys_line_profile_hook_sums_what_was_used_and_acquired(cupy):
    from cupy.cuda.memory_hooks import LineProfileHook

    base = torch.cuda.memory_reserved()
    with LineProfileHook() as hook:
        cupy.empty(100 * MIB, "u1")
        cupy.empty(100 * MIB, "u1")
    hook.print_report(file=(text := io.StringIO()))
    acquired = (torch.cuda.memory_reserved() - base) / MIB
    assert text.getvalue().startswith(f"_root (200.00MB, {acquired:.2f}MB)\n")


def test_arrays_of_a_region_sleep_and_wake(cupy):
    with vramp.region("arrays"):
        array = cupy.full(40 * MIB, 7, dtype=cupy.uint8)
    vramp.sleep("arrays")
    assert vramp.regions()["arrays"].sleeping_bytes == 40 * MIB
    assert int(cupy.arange(4).sum()) == 6
    vramp.wake("arrays")
    assert int(array.min()) == int(array.max()) == 7
