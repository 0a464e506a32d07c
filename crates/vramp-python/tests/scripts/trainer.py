"""Prints a handle to each of so many weights of one size and value, and keeps them until its input ends."""

import pickle
import sys

from rig import filled
from torch.multiprocessing.reductions import reduce_tensor

count, size, value = map(int, sys.argv[1:])
weights = [filled(size, value) for _ in range(count)]
for weight in weights:
    print(pickle.dumps(reduce_tensor(weight)[1]).hex(), flush=True)
sys.stdin.read()
