"""JAX has a cache of its own, which here grows as it is needed."""

import os

os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"

import jax
from timing import run


@jax.jit
def checksum(seed):
    values = jax.numpy.arange(50_000_000, dtype="int32") * (seed + 3) % 1009
    return values.cumsum().sum()


run(lambda index: int(checksum(index)), 800)
