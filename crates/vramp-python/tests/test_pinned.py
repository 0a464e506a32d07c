"""Pinned memory, and the loader's forked workers."""

import pytest
import torch
from rig import MIB, empty, stall, values
from torch.utils.data import DataLoader, TensorDataset

pytestmark = pytest.mark.usefixtures("cuda")


def pinned(size, value):
    return torch.full((size,), value, dtype=torch.uint8).pin_memory()


def test_it_is_pinned_at_its_true_size_and_trimmed():
    torch._C._host_emptyCache()
    before = torch.cuda.host_memory_stats()
    tensor = torch.empty(130 * MIB, dtype=torch.uint8, pin_memory=True)
    assert tensor.is_pinned()
    stats = torch.cuda.host_memory_stats()
    assert stats["allocated_bytes.current"] - before["allocated_bytes.current"] == 130 * MIB
    assert stats["active_requests.current"] - before["active_requests.current"] == 1
    del tensor
    torch._C._host_emptyCache()
    after = torch.cuda.host_memory_stats()
    assert after["allocated_bytes.current"] == before["allocated_bytes.current"]


def test_it_is_aligned_for_direct_reads():
    sizes = [1, 300, 512, 4095, 4096, 8, 5000, 700, 64 << 10, 300_000, 8, MIB + 1] * 2
    tensors = [torch.empty(size, dtype=torch.uint8, pin_memory=True) for size in sizes]
    assert all(it.data_ptr() % (512 if len(it) < 4096 else 4096) == 0 for it in tensors)


def test_a_block_is_not_reused_before_its_copy_has_finished():
    source, target = pinned(MIB, 1), empty(MIB // 2)
    ptr = source.data_ptr()
    stall()
    target.copy_(source[MIB // 2 :], non_blocking=True)
    del source
    assert pinned(MIB, 2).data_ptr() != ptr
    assert values(target) == {1}


def test_a_graph_keeps_the_block_that_it_copies_from():
    source, graph = pinned(MIB, 1), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        target = source.cuda(non_blocking=True)
    source.fill_(2)
    del source
    torch._C._host_emptyCache()
    pinned(MIB, 3)
    graph.replay()
    assert values(target) == {2}


class Dropping(TensorDataset):
    """Each worker frees the copies that it has inherited of the parent's tensors."""

    def __init__(self, data):
        super().__init__(data)
        self.inherited = [empty(MIB), pinned(MIB, 0)]

    def __getitem__(self, index):
        self.inherited.clear()
        return super().__getitem__(index)


@pytest.mark.parametrize("is_pinned", [False, True])
def test_forked_workers_feed_a_pinning_loader(is_pinned):
    data = torch.arange(64 * 1024).reshape(64, 1024)
    dataset = Dropping(data.pin_memory() if is_pinned else data)
    options = {"num_workers": 2, "pin_memory": True, "multiprocessing_context": "fork"}
    loader = DataLoader(dataset, batch_size=8, **options)
    for _ in range(2):
        batches = [(it.is_pinned(), it.cuda(non_blocking=True)) for (it,) in loader]
        assert all(was_pinned for was_pinned, _ in batches)
        assert torch.equal(torch.cat([it.cpu() for _, it in batches]), data)
