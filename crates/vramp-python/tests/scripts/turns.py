"""Streams that take turns on a GPU that is behind, for `reuse:finished`."""

import torch
from rig import MIB, empty, scribble, stall

for stream in [torch.cuda.Stream() for _ in range(4)]:
    with torch.cuda.stream(stream):
        stall(50)
        scribble(empty(1024 * MIB)[:MIB])
print("shared" if torch.cuda.max_memory_reserved() < 1500 * MIB else "not shared")

torch.cuda.synchronize()
torch.cuda.empty_cache()
stuck, other = torch.cuda.Stream(), torch.cuda.Stream()
with torch.cuda.stream(stuck):
    stall(3500)
    scribble(empty(1024 * MIB)[:MIB])
with torch.cuda.stream(other):
    empty(1024 * MIB)
print("waited for it" if stuck.query() else "not stuck")
