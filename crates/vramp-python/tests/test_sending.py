"""Sending tensors to a process that has vramp, and to one that lacks it."""

import os
import warnings

import pytest
import torch
import vramp
from rig import MIB, empty, filled, finish, receiver, start, values
from torch.multiprocessing.reductions import reduce_tensor

pytestmark = pytest.mark.usefixtures("cuda")
SIZE = 20 * MIB


def arrives(ask, size):
    tensor = filled(size, 7)
    return ask(tensor) == "{7}" and values(tensor) == {255}


def free_after_a_trim():
    torch.cuda.ipc_collect()
    torch.cuda.empty_cache()
    return torch.cuda.mem_get_info()[0]


def test_the_sender_gets_back_all_that_its_receiver_has_dropped():
    with receiver("-m", "vramp") as ask, warnings.catch_warnings():
        warnings.simplefilter("error")
        assert arrives(ask, 512) and ask("drop")
        before = free_after_a_trim()
        for _ in range(2):
            assert all(arrives(ask, size) for size in [3 * MIB, 110 * MIB]) and ask("drop")
            torch.cuda.ipc_collect()
        assert free_after_a_trim() >= before - 2 * MIB
        held = filled(SIZE, 1)
        assert ask(held) == "{1}"
        empty(SIZE)
        free_after_a_trim()
        del held
        ask("drop")
        assert free_after_a_trim() >= before - 2 * MIB


@pytest.mark.parametrize("runner", [(), ("-m", "vramp")])
def test_any_process_opens_plain_memory(runner):
    with receiver(*runner) as ask, vramp.torch.plain_memory():
        _before_them = empty(512), empty(3 * MIB)
        assert all(arrives(ask, size) for size in [512, 3 * MIB, 110 * MIB])


@pytest.mark.gpu
def test_a_process_without_vramp_opens_pages_of_one_size():
    with receiver() as ask:
        assert all(arrives(ask, size) for size in [4 * SIZE, 512, 3 * MIB])


def test_the_sender_says_why_that_process_cannot_open_others(tmp_path):
    script = tmp_path / "sender.py"
    script.write_text(
        "from test_sending import *\n"
        "del os.environ['VRAMP_INSTALL']\n"
        "with receiver() as ask:\n"
        "    print(ask(empty(110 * MIB)))\n"
    )
    output, errors = finish(start("-m", "vramp", script))
    assert "future version of torch" in output
    assert "pages of several sizes" in errors and "expandable_segments:False" in errors


def test_a_forked_child_keeps_no_page_that_was_sent():
    before, tensor = free_after_a_trim(), empty(SIZE)
    arguments = reduce_tensor(tensor)[1]
    is_ready, may_end = os.pipe(), os.pipe()
    if (child := os.fork()) == 0:
        os.write(is_ready[1], b".")
        os._exit(len(os.read(may_end[0], 1)) - 1)
    os.read(is_ready[0], 1)
    # As a receiver does when it has finished.
    torch.UntypedStorage._release_ipc_counter_cuda(*arguments[-4:-2])
    del tensor
    after = free_after_a_trim()
    os.write(may_end[1], b".")
    assert os.waitpid(child, 0)[1] == 0
    assert after >= before - 2 * MIB
