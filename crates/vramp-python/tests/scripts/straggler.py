"""Memory is tight, and a recorded stream is stuck for 11 s, as in a collective with a slow rank."""

import torch
from rig import MIB, empty, limit_to, stall

side = torch.cuda.Stream()
limit_to(1536 * MIB)
bucket = empty(1024 * MIB)
with torch.cuda.stream(side):
    stall(11_000)
bucket.record_stream(side)
del bucket
empty(1024 * MIB)
print("served" if side.query() else "served too soon")
