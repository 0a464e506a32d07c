"""CuPy has a cache of its own, over cudaMalloc."""

import cupy
from timing import run


def step(index):
    values = cupy.arange(4_000_000 * (index + 1), dtype=cupy.int64)
    return int(cupy.sort(values * 7919 % 100_003)[::1000].sum())


run(step, 160)
