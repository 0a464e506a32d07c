"""PyTorch with its own allocator, and pinned batches."""

import torch
from timing import run

torch.manual_seed(0)
layers = [it for _ in range(4) for it in (torch.nn.Linear(4096, 4096), torch.nn.GELU())]
model = torch.nn.Sequential(*layers).cuda()
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5)
batches = [torch.randn(256 * (index + 1), 4096).pin_memory() for index in range(8)]


def step(index):
    loss = model(batches[index].cuda(non_blocking=True)).square().mean()
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    return loss.item()


run(step, 48)
