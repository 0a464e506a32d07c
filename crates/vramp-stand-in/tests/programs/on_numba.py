"""Numba allocates each array by cuMemAlloc."""

import numpy as np

# NumPy has dropped these names, and numba-cuda still looks them up.
vars(np).update(row_stack=np.vstack, trapz=np.trapezoid, in1d=np.isin)

from numba import cuda
from timing import run


@cuda.jit
def add_squares(values, squares):
    index = cuda.grid(1)
    if index < values.size:
        squares[index] = values[index] * values[index] + index


def step(index):
    values = cuda.to_device(np.arange(20_000 * (index + 1), dtype=np.int64))
    squares = cuda.device_array_like(values)
    add_squares[values.size // 256 + 1, 256](values, squares)
    return int(squares.copy_to_host().sum())


run(step, 600)
