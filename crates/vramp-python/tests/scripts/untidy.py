"""Fails captures, and exits with tensors, pools and a thread alive. It prints its peak."""

import contextlib
import threading
import time

import torch

MIB = 1 << 20


def empty(size):
    return torch.empty(size, dtype=torch.uint8, device="cuda")


def fail_a_capture():
    failing, own_pool = torch.cuda.CUDAGraph(), torch.cuda.graph_pool_handle()
    with contextlib.suppress(RuntimeError), torch.cuda.graph(failing, pool=own_pool, stream=side):
        empty(100 * MIB).zero_()
        side.synchronize()
    if torch.__version__.startswith("2.13."):
        # This release ends the route, as if all were well, and keeps its reference to the pool.
        torch._C._cuda_releasePool(0, own_pool)


def memory_returns():
    torch.cuda.empty_cache()
    return torch.cuda.memory_reserved() - reserved < 100 * MIB


def churn():
    while True:
        torch.cuda.memory_allocated()


try:
    empty(2048 * MIB)
except torch.OutOfMemoryError:
    pinned = torch.empty(8, pin_memory=True)
assert torch.cuda.host_memory_stats()["allocated_bytes.current"] >= 64 * MIB

graph, side, odd = torch.cuda.CUDAGraph(), torch.cuda.Stream(), empty(7)
with torch.cuda.graph(graph):
    output = empty(3 * MIB + 1).zero_()
output.record_stream(torch.cuda.current_stream())
pool = torch.cuda.MemPool()
with torch.cuda.use_mem_pool(pool):
    pooled = empty(5 * MIB)

torch.cuda.empty_cache()
reserved = torch.cuda.memory_reserved()
fail_a_capture()
assert memory_returns() and torch.cuda.max_memory_reserved() >= 100 * MIB

capturer = threading.Thread(target=fail_a_capture)
capturer.start()
capturer.join()
# Python's join returns before the thread has run its C++ destructors.
assert any(memory_returns() or time.sleep(0.01) for _ in range(500))

threading.Thread(target=churn, daemon=True).start()
print(torch.cuda.memory_stats()["requested_bytes.all.peak"])
