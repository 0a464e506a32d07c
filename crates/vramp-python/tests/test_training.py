"""What needs real kernels: cuDNN's search, graphed and compiled models, and several ranks."""

import copy

import pytest
import torch
from rig import MIB, SCRIPTS, finish, limit_to, start
from torch import nn

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("cuda")]


def mlp():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(512, 2048), nn.ReLU(), nn.Linear(2048, 512)).cuda()


def train(model, call, batches):
    optimizer, losses = torch.optim.SGD(model.parameters(), lr=0.1), []
    for batch in batches:
        torch.compiler.cudagraph_mark_step_begin()
        loss = call(batch).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses


@pytest.mark.parametrize("is_tight", [False, True])
def test_cudnn_searches_within_the_memory_that_is_left(is_tight):
    layer = nn.Conv2d(64, 64, 3).cuda()
    images = torch.randn(32, 64, 56 + is_tight, 56, device="cuda")
    expected = layer(images)
    torch.cuda.empty_cache()
    if is_tight:
        limit_to(torch.cuda.memory_reserved() + 200 * MIB)
    with torch.backends.cudnn.flags(enabled=True, benchmark=True):
        found = layer(images[:31])
        found.sum().backward()
    assert (found - expected[:31]).abs().max().item() < 1e-2


def test_graphed_callables_train_as_eager_ones_do():
    eager, batches = mlp(), torch.randn(5, 256, 512, device="cuda")
    graphed = torch.cuda.make_graphed_callables(copy.deepcopy(eager), (batches[0].clone(),))
    assert train(graphed, graphed, batches) == pytest.approx(train(eager, eager, batches))


def test_reduce_overhead_trains_and_branches_by_checkpoints():
    assert "checkpoints" in finish(start("-m", "vramp", SCRIPTS / "reduce_overhead.py"))[0]


@pytest.mark.parametrize(("backend", "ranks"), [("nccl", 1), ("gloo", 2)])
def test_ddp_and_fsdp_train_under_torchrun(backend, ranks):
    launcher = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    script = ["-m", "vramp", SCRIPTS / "distributed.py", backend]
    output, _ = finish(start(*launcher, f"--nproc-per-node={ranks}", *script))
    assert output.count("trained under vramp") == ranks
