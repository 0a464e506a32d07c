"""A capture fails on a thread that then sleeps. PyTorch never says that it has ended."""

import contextlib
import threading

import torch
from rig import MIB, RUNTIME, SIMULATOR, empty, limit_to, new_raw_stream

has_failed, side = threading.Event(), torch.cuda.Stream()


def fail_and_sleep():
    with contextlib.suppress(RuntimeError), torch.cuda.graph(torch.cuda.CUDAGraph()):
        torch.cuda.current_stream().synchronize()
    has_failed.set()
    threading.Event().wait()


threading.Thread(target=fail_and_sleep, daemon=True).start()
has_failed.wait()
limit_to(200 * MIB)
empty(128 * MIB).record_stream(side)
with torch.cuda.stream(side):
    empty(128 * MIB)
print("served")

# Nor may the stream of a failed capture be asked about once it is destroyed.
handle = new_raw_stream()
with torch.cuda.stream(torch.cuda.ExternalStream(handle.value)), contextlib.suppress(RuntimeError):
    graph = torch.cuda.CUDAGraph()
    graph.capture_begin()
    RUNTIME.cudaStreamSynchronize(handle)
    graph.capture_end()
RUNTIME.cudaGetLastError()
assert RUNTIME.cudaStreamDestroy(handle) == 0
empty(1)
assert not SIMULATOR or SIMULATOR.simulated_hazards() == 0
