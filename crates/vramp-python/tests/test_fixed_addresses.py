"""Tensors at addresses that the program chooses, in this process or a later one."""

import contextlib
import pickle

import pytest
import torch
from rig import MIB, SCRIPTS, empty, finish, scribble, since, start, values

pytestmark = pytest.mark.usefixtures("cuda")
SIZE = 40 * MIB


@since(2, 13)
@pytest.mark.parametrize("is_in_pool", [False, True])
def test_storages_return_to_their_addresses_in_any_order(is_in_pool):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph) if is_in_pool else contextlib.nullcontext():
        tensors = [empty(size) for size in [1024, SIZE, 3 * MIB] * 6]
        del tensors[1::3]
        # It joins the holes.
        tensors.append(empty(5 * SIZE))
        places = [(it.untyped_storage(), it.nbytes, it.data_ptr()) for it in tensors]
        reserved = torch.cuda.memory_reserved()
        for storage, _, _ in places:
            storage.resize_(0)
        for storage, size, address in reversed(places):
            storage._resize_with_addr_(size, address)
        assert [it.data_ptr() for it in tensors] == [address for _, _, address in places]
        assert torch.cuda.memory_reserved() == reserved
        spare = empty(0).untyped_storage()
        for address in [places[0][2], places[-1][2] + MIB, 1 << 20]:
            pytest.raises(RuntimeError, spare._resize_with_addr_, 512, address).match("no idle")
        pytest.raises(RuntimeError, spare._resize_with_addr_, 512, 8).match("aligned")
        scribble(tensors[-1])
    if is_in_pool:
        graph.replay()
    assert values(tensors[-1]) == {255}


@since(2, 16)
def test_a_later_process_has_its_tensors_where_an_earlier_one_had(tmp_path):
    saved = tmp_path / "saved.pickle"
    finish(start("-m", "vramp", SCRIPTS / "addresses.py", "save", saved))
    assert finish(start("-m", "vramp", SCRIPTS / "addresses.py", "restore", saved))[0] == "same\n"
    assert len(pickle.loads(saved.read_bytes())["segments"]) > 2


@since(2, 16)
def test_addresses_that_are_taken_are_refused():
    _tensor, reserved = empty(SIZE), torch.cuda.memory_reserved()
    with pytest.raises(RuntimeError, match="addresses are taken"):
        torch.cuda.memory._restore_expandable_segments(torch.cuda.memory_snapshot(), (0, 0))
    assert torch.cuda.memory_reserved() == reserved
