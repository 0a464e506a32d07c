"""Figures that cost something to keep, and saved states of pools."""

import json

import pytest
import torch
import vramp
from rig import MIB, empty, scribble

pytestmark = pytest.mark.usefixtures("cuda")


def stat(name):
    return torch.cuda.memory_stats()[name]


@pytest.mark.parametrize("place", ["cache", "plain", "graph"])
def test_inactive_split_is_what_empty_cache_leaves_idle(place):
    def fragment():
        tensors = [empty(size) for size in [1024] * 64 + [3 * MIB] * 64]
        return tensors[::16]

    if place == "graph":
        with torch.cuda.graph(torch.cuda.CUDAGraph()):
            kept = [scribble(it) for it in fragment()]
    elif place == "plain":
        with vramp.torch.plain_memory():
            kept = fragment()
    else:
        kept = fragment()
    shown, ranges = stat("inactive_split_bytes.all.current"), stat("inactive_split.all.current")
    torch.cuda.empty_cache()
    assert shown == stat("reserved_bytes.all.current") - stat("active_bytes.all.current") > 0
    assert shown == stat("inactive_split_bytes.all.current") and ranges >= len(kept) - 1
    assert 0 < stat("inactive_split_bytes.small_pool.current") < shown
    del kept
    assert stat("inactive_split_bytes.all.current") < shown == stat("inactive_split_bytes.all.peak")
    torch.cuda.reset_peak_memory_stats()
    assert stat("inactive_split_bytes.all.peak") < shown


@pytest.mark.parametrize("context", ["state", "alloc", "all"])
def test_entries_for_pages_have_stacks_at_pytorchs_levels(context):
    torch.cuda.memory._record_memory_history(context=context, stacks="python")
    empty(64 * MIB)
    torch.cuda.empty_cache()
    entries = torch.cuda.memory._snapshot()["device_traces"][0]

    def mentions(action, function):
        return {function in json.dumps(it) for it in entries if it["action"] == action}

    assert mentions("segment_map", "test_entries") == {context != "state"}
    assert mentions("segment_unmap", "empty_cache") == {context == "all"}


def test_pinning_and_unpinning_are_timed():
    torch._C._host_emptyCache()
    torch.cuda.reset_accumulated_host_memory_stats()
    torch.cuda.reset_peak_host_memory_stats()
    for _ in range(3):
        torch.empty(64 * MIB, dtype=torch.uint8, pin_memory=True)
    torch._C._host_emptyCache()
    stats = torch.cuda.host_memory_stats()
    for name in ("host_alloc_time", "host_free_time"):
        assert stats[f"{name}.count"] == 1
        assert stats[f"{name}.total"] == stats[f"{name}.min"] == stats[f"{name}.max"] > 0


def restores_the_same_snapshot(pool):
    def layout():
        def blocks(segment):
            return [(it["size"], it["requested_size"], it["state"]) for it in segment["blocks"]]

        return [
            (it["address"], it["stream"], blocks(it)) for it in torch.cuda.memory_snapshot(pool)
        ]

    before, state = layout(), torch._C._cuda_getCheckpointState(0, pool)
    torch._C._cuda_setCheckpointPoolState(0, state, [], [])
    return layout() == before


def test_a_pool_with_joined_holes_restores_the_same_snapshot():
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        live = [empty(size) for size in [700, 40 * MIB, 3 * MIB] * 6]
        del live[1::3]
        live.append(scribble(empty(100 * MIB)))
    assert len(torch.cuda.memory_snapshot(graph.pool())) > 3
    assert restores_the_same_snapshot(graph.pool())


@pytest.mark.gpu
def test_a_whole_resnet_restores_the_same_snapshot():
    model = pytest.importorskip("torchvision").models.resnet50().cuda()
    images, side = torch.rand(4, 3, 224, 224, device="cuda"), torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        expected = model(images).detach()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=side):
        output = model(images)
    assert restores_the_same_snapshot(graph.pool())
    graph.replay()
    torch.testing.assert_close(output, expected)
