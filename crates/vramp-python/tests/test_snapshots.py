"""Snapshots, and the history of allocations."""

import pickle

import pytest
import torch
from rig import MIB, empty, scribble, since, stall
from torch.cuda import _memory_viz

pytestmark = pytest.mark.usefixtures("cuda")


def blocks_by_address(snapshot):
    return {it["address"]: it for segment in snapshot["segments"] for it in segment["blocks"]}


def test_each_block_is_at_its_pointer_and_segments_add_up_to_what_is_reserved():
    side = torch.cuda.Stream()
    tensors = [empty(size) for size in [700, *[64 * MIB] * 6]]
    del tensors[1::2]
    tensors.append(empty(150 * MIB))
    with torch.cuda.stream(side):
        tensors.append(empty(900))
        stall()
        scribble(tensors[1]).record_stream(side)
    pending = tensors.pop(1).data_ptr()

    snapshot = torch.cuda.memory._snapshot()
    blocks, segments = blocks_by_address(snapshot), snapshot["segments"]
    for tensor in tensors:
        block = blocks[tensor.data_ptr()]
        assert (block["state"], block["requested_size"]) == ("active_allocated", len(tensor))
    assert blocks[pending]["state"] == "active_pending_free"
    segments = [it for it in segments if it["device"] == 0]
    assert sum(it["total_size"] for it in segments) == torch.cuda.memory_reserved()
    assert sum(it["allocated_size"] for it in segments) == torch.cuda.memory_allocated()
    assert side.cuda_stream in {it["stream"] for it in segments}


def test_the_history_has_stacks_and_opens_in_pytorchs_tools(tmp_path):
    torch.cuda.memory._record_memory_history(stacks="python")
    kept, ptr = empty(3 * MIB), empty(50 * MIB).data_ptr()
    with pytest.raises(torch.OutOfMemoryError):
        empty(1 << 50)
    torch.cuda.empty_cache()
    torch.cuda.memory._dump_snapshot(tmp_path / "snapshot.pickle")

    snapshot = pickle.loads((tmp_path / "snapshot.pickle").read_bytes())
    trace = snapshot["device_traces"][0]
    of_block = [it for it in trace if it.get("addr") == ptr and it["size"] == 50 * MIB]
    actions = [it["action"] for it in of_block if not it["action"].startswith("segment")]
    assert actions == ["alloc", "free_requested", "free_completed"]
    assert {"oom", "segment_map", "segment_unmap"} <= {it["action"] for it in trace}
    assert [it["time_us"] for it in trace] == sorted(it["time_us"] for it in trace)
    assert blocks_by_address(snapshot)[kept.data_ptr()]["frames"][0]["name"] == "empty"
    assert "50.0MiB" in _memory_viz.trace(snapshot)
    assert "total_reserved" in _memory_viz.segsum(snapshot)


@since(2, 11)
def test_the_history_keeps_its_latest_entries_and_skips_what_it_is_told_to():
    torch.cuda.memory._record_memory_history(max_entries=4, skip_actions=["free_completed"])
    for size in range(1, 6):
        empty(size)
    trace = torch.cuda.memory._snapshot()["device_traces"][0]
    expected = [(action, size) for size in (4, 5) for action in ("alloc", "free_requested")]
    assert [(it["action"], it["size"]) for it in trace] == expected
