"""Trains one model alone, under DDP and under both FSDPs, and compares their losses."""

import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.fsdp.wrap import ModuleWrapPolicy

torch.cuda.set_device(0)
dist.init_process_group(sys.argv[1])


def sharded(model):
    mesh = dist.init_device_mesh("cuda", (dist.get_world_size(),))
    for module in [*model[::2], model]:
        fully_shard(module, mesh=mesh)
    return model


def losses(wrap):
    torch.manual_seed(0)
    layers = [layer for _ in range(4) for layer in (nn.Linear(1024, 1024), nn.Tanh())]
    model = wrap(nn.Sequential(*layers).cuda())
    optimizer = torch.optim.SGD(model.parameters(), lr=10)
    # Every rank gets the same batches, so the mean gradient is that of one.
    for rows in (512, 2048, 300, 4096, 1000):
        loss = model(torch.randn(rows, 1024, device="cuda")).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        yield loss.detach()


expected = torch.stack(list(losses(lambda model: model)))
for wrap in [
    nn.parallel.DistributedDataParallel,
    lambda it: FullyShardedDataParallel(it, auto_wrap_policy=ModuleWrapPolicy({nn.Linear})),
    sharded,
]:
    torch.testing.assert_close(torch.stack(list(losses(wrap))), expected, rtol=1e-4, atol=0)
    print("matches:", wrap.__name__, file=sys.stderr, flush=True)
dist.destroy_process_group()
# The ranks share their output, and `print` writes each argument by itself.
print(f"trained under {torch.cuda.get_allocator_backend()}")
