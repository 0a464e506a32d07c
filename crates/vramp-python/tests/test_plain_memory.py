"""`expandable_segments:False`, switching caching off, and the other settings that programs flip."""

import ctypes
import inspect

import pytest
import torch
import vramp
from rig import (
    MIB,
    driver,
    empty,
    filled,
    finish,
    has_classic_handle,
    limit_to,
    new_raw_stream,
    overlap,
    scribble,
    stall,
    start,
    values,
)

pytestmark = pytest.mark.usefixtures("cuda")
SIZE = 32 * MIB
configure = torch._C._accelerator_setAllocatorSettings


def settings():
    return torch.cuda.memory._snapshot()["allocator_settings"]


def run(tmp_path, steps, **variables):
    script = tmp_path / "script.py"
    script.write_text(f"import os, torch\nfrom rig import *\n{steps}")
    return finish(start("-m", "vramp", script, **variables))[0]


def test_the_switch_takes_effect_at_once_and_until_it_is_set_back():
    paged = filled(SIZE, 1)
    empty(SIZE)
    configure("expandable_segments:False")
    plain = [filled(size, 2) for size in (SIZE, 512)]
    configure("garbage_collection_threshold:0.9")
    with pytest.warns(UserWarning, match="no effect under vramp: garbage_collection_threshold "):
        plain.append(filled(SIZE, 2))
    assert not settings()["expandable_segments"]
    configure("expandable_segments:True")
    assert all(map(has_classic_handle, plain)) and all(values(it) == {2} for it in plain)
    del plain
    assert not has_classic_handle(empty(SIZE)) and values(paged) == {1}


def test_graphs_of_one_pool_get_each_kind():
    source, pool = filled(SIZE, 3), torch.cuda.graph_pool_handle()
    graphs, outputs = [torch.cuda.CUDAGraph() for _ in range(3)], []

    def capture(graph):
        with torch.cuda.graph(graph, pool=pool):
            outputs.append(source.clone().clone())

    capture(graphs[0])
    with vramp.torch.plain_memory():
        capture(graphs[1])
    capture(graphs[2])
    assert list(map(has_classic_handle, outputs)) == [False, True, False]
    for graph, output in zip(graphs, outputs):
        graph.replay()
        assert values(output) == {3}


def test_the_scope_nests_and_keeps_the_other_settings():
    configure("max_split_size_mb:512,expandable_segments:True")
    with vramp.torch.plain_memory():
        with vramp.torch.plain_memory():
            assert settings()["max_split_size"] == 512 * MIB
        assert not settings()["expandable_segments"]
    assert settings()["PYTORCH_CUDA_ALLOC_CONF"] == "max_split_size_mb:512,expandable_segments:True"
    configure("expandable_segments:True")


def test_plain_memory_keeps_to_its_stream_and_waits_for_recorded_ones():
    side, external = torch.cuda.Stream(), torch.cuda.ExternalStream(new_raw_stream().value)
    with vramp.torch.plain_memory():
        tensor = filled(SIZE, 4)
        address = tensor.data_ptr()
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            stall()
            copy = tensor.clone()
        tensor.record_stream(side)
        del tensor
        assert not overlap(scribble(empty(SIZE)), address, SIZE)
        torch.cuda.synchronize()
        with torch.cuda.stream(external):
            own = empty(SIZE).data_ptr()
            assert own != address and own == empty(SIZE).data_ptr()
    assert values(copy) == {4}


def test_each_kind_gets_the_others_idle_memory_in_a_shortage():
    limit_to(torch.cuda.memory_reserved() + 5 * SIZE)
    for _ in range(2):
        empty(4 * SIZE)
        with vramp.torch.plain_memory():
            assert has_classic_handle(empty(4 * SIZE))


@pytest.mark.parametrize(
    ("variables", "text", "is_plain"),
    [
        ({}, "expandable_segments:True", False),
        ({"PYTORCH_ALLOC_CONF": "expandable_segments:False"}, "expandable_segments:False", True),
        (
            {"PYTORCH_ALLOC_CONF": "max_split_size_mb:64,"},
            "max_split_size_mb:64,expandable_segments:True",
            False,
        ),
        ({"TORCH_NCCL_USE_TENSOR_REGISTER_ALLOCATOR_HOOK": "1"}, "", True),
    ],
)
def test_the_settings_say_which_kind_a_job_starts_with(tmp_path, variables, text, is_plain):
    steps = "print(has_classic_handle(empty(MIB)))\n"
    steps += "print(torch.cuda.memory._snapshot()['allocator_settings']['PYTORCH_CUDA_ALLOC_CONF'])"
    assert run(tmp_path, steps, **variables) == f"{is_plain}\n{text}\n"


def test_a_backend_key_may_come_at_any_time(tmp_path):
    steps = "os.environ['PYTORCH_ALLOC_CONF'] = 'backend:native'\n"
    steps += "first = filled(8, 1)\n"
    steps += "torch._C._accelerator_setAllocatorSettings('backend:native')\n"
    steps += "print(values(first.clone()), torch.cuda.get_allocator_backend())"
    assert run(tmp_path, steps) == "{1} vramp\n"


def test_setting_other_keys_leaves_pages_announced(tmp_path):
    steps = """
        empty(8)
        torch._C._accelerator_setAllocatorSettings("per_process_memory_fraction:0.9")
        print(torch.cuda.memory._snapshot()["allocator_settings"]["PYTORCH_CUDA_ALLOC_CONF"])"""
    assert (
        run(tmp_path, inspect.cleandoc(steps))
        == "per_process_memory_fraction:0.9,expandable_segments:True\n"
    )


def test_caching_is_switched_off_and_on(tmp_path):
    cached, before = filled(SIZE, 5), torch.cuda.memory_reserved()
    raw, side = torch.cuda.caching_allocator_alloc(SIZE), torch.cuda.Stream()
    torch.cuda.caching_allocator_enable(False)
    try:
        uncached, free = cached.clone(), torch.cuda.mem_get_info()[0]
        torch.cuda.caching_allocator_delete(torch.cuda.caching_allocator_alloc(SIZE))
        torch.cuda.caching_allocator_delete(raw)
        uncached.record_stream(side)
    finally:
        torch.cuda.caching_allocator_enable(True)
    assert values(uncached) == {5} and torch.cuda.memory_reserved() <= before + SIZE + 8 * MIB
    del uncached
    assert torch.cuda.mem_get_info()[0] >= free + SIZE
    steps = "tensor = filled(MIB, 6)\nprint(values(tensor), torch.cuda.memory_reserved())"
    assert run(tmp_path, steps, PYTORCH_NO_CUDA_MEMORY_CACHING="1") == "{6} 0\n"


@pytest.mark.gpu
def test_pages_are_marked_for_rdma_where_the_device_has_it():
    supported, marked, tensor = ctypes.c_int(), ctypes.c_int(), empty(100 * MIB)
    rdma_with_mapping, is_rdma_capable = 110, 15
    assert driver().cuDeviceGetAttribute(ctypes.byref(supported), rdma_with_mapping, 0) == 0
    ptr = ctypes.c_uint64(tensor.data_ptr())
    assert driver().cuPointerGetAttribute(ctypes.byref(marked), is_rdma_capable, ptr) == 0
    assert marked.value == supported.value
