"""The loop that the Python programs share."""

import sys
import time


def run(step, steps):
    """Prints the steps' results, and on standard error their time after a warm-up."""
    for index in range(8):
        step(index)
    start = time.perf_counter()
    results = [step(index % 8) for index in range(steps)]
    print(f"seconds: {time.perf_counter() - start:.6f}", file=sys.stderr)
    print(results)
