"""Trains a compiled model, then takes turns between two successors of one graph."""

import copy

import torch
from torch import nn
from torch._inductor import config, cudagraph_trees

# It then compares the pool's blocks with its own tensors at every step.
config.triton.slow_path_cudagraph_asserts = True
config.compile_threads = 1
assert torch.cuda.get_allocator_backend() == "vramp"

eager = nn.Sequential(nn.Linear(512, 2048), nn.ReLU(), nn.Linear(2048, 512)).cuda()
model = copy.deepcopy(eager)
compiled = torch.compile(model, mode="reduce-overhead")
optimizers = [torch.optim.SGD(it.parameters(), lr=0.1) for it in (eager, model)]
for batch in torch.randn(5, 1024, 512, device="cuda"):
    torch.compiler.cudagraph_mark_step_begin()
    losses = []
    for call, optimizer in zip((eager, compiled), optimizers):
        loss = call(batch.clone()).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    assert abs(losses[0] - losses[1]) < 1e-4, losses

steps = [lambda x: (x @ x).sin(), lambda x: (x @ x).cos() + 1, lambda x: (x @ x @ x).tanh()]
graphed = [torch.compile(step, mode="reduce-overhead") for step in steps]
with torch.no_grad():
    for branch in [1, 1, 1, 1, 2, 2, 2, 1, 2]:
        torch.compiler.cudagraph_mark_step_begin()
        x = torch.randn(1024, 1024, device="cuda") / 1024
        first = graphed[0](x)
        second = graphed[branch](first)
        torch.testing.assert_close(first, steps[0](x))
        torch.testing.assert_close(second, steps[branch](steps[0](x)))

manager = cudagraph_trees.get_container(0).tree_manager
assert manager.debug_checkpointing_counter > 0
print(manager.debug_checkpointing_counter, "checkpoints")
