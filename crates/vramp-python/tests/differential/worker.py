"""Usage: ALLOCATOR FEATURE,... SEED...

Leaves those features out. Prints a line for each seed, and ends at the first difference.
"""

import gc
import os
import signal
import sys

import torch
import vramp

from differential.generator import generate
from differential.player import Difference, Machine

SECONDS_FOR_A_PROGRAM = 120

allocator, without, *seeds = sys.argv[1:]
if allocator == "vramp":
    vramp.torch.install()
assert torch.cuda.get_allocator_backend() == allocator
machine = Machine()
# Or each collection would walk all of PyTorch's objects.
gc.freeze()
for seed in seeds:
    signal.alarm(SECONDS_FOR_A_PROGRAM)
    try:
        machine.run(generate(int(seed), without.split(",")))
    except (RuntimeError, Difference) as error:
        print(str(error).splitlines()[0], flush=True)
        # A broken capture or a bad access spoils the process.
        break
    print("right", flush=True)
os._exit(0)
