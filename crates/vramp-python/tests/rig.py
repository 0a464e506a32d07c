"""What the tests share. They move data only by fills and copies, which the simulator runs too."""

import ctypes
import os
import pickle
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch
from torch.multiprocessing.reductions import reduce_tensor
from vramp._releases import release_of

MIB = 1 << 20
SCRIPTS = Path(__file__).parent / "scripts"
RUNTIME = ctypes.CDLL(None)
SIMULATOR = RUNTIME if hasattr(RUNTIME, "simulated_hazards") else None
RELEASE = release_of(torch.__version__)


def since(*release):
    """Marks a test of something that older releases of PyTorch lack."""
    return pytest.mark.skipif(RELEASE < release, reason="needs PyTorch {}.{}".format(*release))


def empty(size, device="cuda"):
    return torch.empty(size, dtype=torch.uint8, device=device)


def filled(size, value):
    return torch.full((size,), value, dtype=torch.uint8).cuda()


def scribble(tensor):
    """Queues filling it with 255. PyTorch's own fills are kernels."""
    ptr, size = ctypes.c_void_p(tensor.data_ptr()), ctypes.c_size_t(tensor.nbytes)
    assert RUNTIME.cudaMemsetAsync(ptr, 255, size, current_stream()) == 0
    return tensor


def current_stream():
    return ctypes.c_void_p(torch.cuda.current_stream().cuda_stream)


def new_raw_stream():
    """A stream that PyTorch does not own, and that does not synchronise with the default stream."""
    handle = ctypes.c_void_p()
    assert RUNTIME.cudaStreamCreateWithPriority(ctypes.byref(handle), 1, 0) == 0
    return handle


@contextmanager
def allocating(pool, handle):
    """Allocates in `pool`, on the stream with that raw handle."""
    with torch.cuda.stream(torch.cuda.ExternalStream(handle.value)), torch.cuda.use_mem_pool(pool):
        yield


def values(tensor):
    on_host = tensor.cpu()
    return {on_host.min().item(), on_host.max().item()}


def stall(milliseconds=300):
    """Holds back the current stream's later work."""
    if SIMULATOR:
        assert SIMULATOR.simulated_stall(current_stream(), milliseconds) == 0
    else:
        torch.cuda._sleep(milliseconds * 2_000_000)


def overlap(tensor, ptr, size):
    return tensor.data_ptr() < ptr + size and ptr < tensor.data_ptr() + tensor.nbytes


def limit_to(size):
    # PyTorch rounds the product down. On some cards that would lose a byte, and so a whole page.
    fraction = (size + 0.5) / torch.cuda.mem_get_info()[1]
    torch.cuda.set_per_process_memory_fraction(min(fraction, 1.0))


def start(*arguments, stdin=None, **variables):
    command = [sys.executable, *map(str, arguments)]
    # So that scripts can import this module too.
    path = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(SCRIPTS.parent)]))
    environment = {**os.environ, "PYTHONPATH": path, **variables}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen(command, env=environment, stdin=stdin, **pipes)


def finish(process, status=0):
    """Its output and its errors."""
    output, errors = process.communicate(timeout=240)
    assert process.returncode == status, errors
    return output, errors


@contextmanager
def receiver(*runner):
    """Another process, which opens the tensors that it is given until it is told to drop them."""
    process = start(*runner, SCRIPTS / "receiver.py", stdin=subprocess.PIPE)

    def ask(order):
        text = order if isinstance(order, str) else pickle.dumps(reduce_tensor(order)[1]).hex()
        print(text, file=process.stdin, flush=True)
        return process.stdout.readline().strip() or process.stderr.read()

    yield ask
    assert ask("drop") == "dropped"
    finish(process)
    torch.cuda.ipc_collect()


def driver():
    return ctypes.CDLL("libcuda.so.1")


def segment_of(tensor):
    def holds(segment):
        return 0 <= tensor.data_ptr() - segment["address"] < segment["total_size"]

    return next(filter(holds, torch.cuda.memory_snapshot()))


def has_classic_handle(tensor):
    """Whether CUDA gives a classic IPC handle for the allocation that the tensor lies in."""
    base = ctypes.c_void_p(segment_of(tensor)["address"])
    status = RUNTIME.cudaIpcGetMemHandle(ctypes.create_string_buffer(64), base)
    RUNTIME.cudaGetLastError()
    return status == 0


class PlugIn:
    """An allocator for a `MemPool`, whose calls run Python as vLLM's do."""

    ALLOC = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_void_p)
    FREE = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_void_p)

    def __init__(self, get=None, put=None):
        self.get, self.put = get or self.malloc, put or self.release
        # The size of each segment that it has given, by address and in that order.
        self.segments = {}
        self.callbacks = self.ALLOC(self.alloc), self.FREE(self.free)
        addresses = (ctypes.cast(it, ctypes.c_void_p).value for it in self.callbacks)
        self.allocator = torch._C._cuda_customAllocator(*addresses)

    @staticmethod
    def malloc(size):
        ptr = ctypes.c_void_p()
        RUNTIME.cudaMalloc(ctypes.byref(ptr), ctypes.c_size_t(size))
        return ptr.value

    @staticmethod
    def release(ptr):
        assert RUNTIME.cudaFree(ctypes.c_void_p(ptr)) == 0

    def alloc(self, size, _device, _stream):
        if ptr := self.get(size):
            self.segments[ptr] = size
        return ptr

    def free(self, ptr, _size, _device, _stream):
        del self.segments[ptr]
        self.put(ptr)
