"""Makes one measurement under one allocator, once it is given a line of input."""

import ctypes
import gc
import hashlib
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from random import Random
from typing import Any

import jobs
import torch
import vramp
from vramp import _library, _shim

Result = dict[str, Any]

SECONDS_FOR_A_TASK = 300
BACKENDS = {"vramp": "vramp", "torch-async": "cudaMallocAsync"}
# cuBLAS and cuDNN allocate for themselves, and have errors of their own.
SIGNS_OF_A_FULL_DEVICE = ["out of memory", "ALLOC", "CUDNN_STATUS_INTERNAL_ERROR"]


def run_pass(job: jobs.Job, steps: int) -> tuple[float, list[torch.Tensor]]:
    """The seconds for a step, and each one's result. Every pass has the same shapes."""
    torch.manual_seed(0)
    random = Random(1)
    torch.cuda.synchronize()
    start = time.perf_counter()
    results = [job.step(random) for _ in range(steps)]
    torch.cuda.synchronize()
    return (time.perf_counter() - start) / steps, results


def measure(name: str, passes: int) -> Result:
    """The peaks over a warm-up and the timed passes."""
    job = getattr(jobs, name)()
    at_rest = torch.cuda.memory_allocated()
    # A full collection over these imports takes as long as a step.
    gc.collect()
    gc.freeze()
    first, *seconds = [run_pass(job, job.steps)[0] for _ in range(1 + passes)]
    stats, (free, total) = torch.cuda.memory_stats(), torch.cuda.mem_get_info()
    return {
        "first": first,
        "seconds": seconds,
        "at_rest": at_rest,
        "requested": stats["requested_bytes.all.peak"],
        "reserved": stats["reserved_bytes.all.peak"],
        "in_use": total - free,
    }


def measure_limited(name: str, passes: int, limit: int | None) -> Result:
    """The same, where the allocator may reserve at most `limit` bytes."""
    if limit:
        torch.cuda.set_per_process_memory_fraction(limit / torch.cuda.mem_get_info()[1])
    return measure(name, passes)


def digest(name: str) -> Result:
    """A hash of the results of a third of the steps, then of the weights and the optimizer's state."""
    os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
    torch.use_deterministic_algorithms(True)
    job = getattr(jobs, name)()
    _, results = run_pass(job, job.steps // 3)
    if not all(result.isfinite().item() for result in results):
        raise ArithmeticError("a result is not finite")
    # Most updates round away in a 16-bit weight, but the optimizer's averages show every gradient.
    states = job.optimizer.state.values() if job.optimizer else []
    averages = [it for state in states for it in state.values()]
    hasher = hashlib.sha256()
    for tensor in [*results, *job.model.state_dict().values(), *averages]:
        hasher.update(tensor.detach().flatten().view(torch.uint8).cpu().numpy())
    return {"digest": hasher.hexdigest()}


def largest_batch(cap: int, most: int) -> Result:
    """The largest batch that fine-tuning completes when the driver has only `cap` bytes to give."""
    # Kernels are loaded at their first use, into memory that should not count against the cap.
    completes(1)
    empty_cache()
    ballast = ctypes.c_size_t(torch.cuda.mem_get_info()[0] - cap)
    if ctypes.CDLL("libcuda.so.1").cuMemAlloc_v2(ctypes.byref(ctypes.c_uint64()), ballast) != 0:
        raise MemoryError("the device has less memory than the cap")
    return {"batch": next(filter(completes, range(most, 0, -1)), 0)}


def empty_cache() -> None:
    """Also of what only a cycle of references holds."""
    gc.collect()
    torch.cuda.empty_cache()


def completes(batch: int) -> bool:
    """Starts from an empty cache."""
    empty_cache()
    try:
        job = jobs.lora_checkpointed(batch)
        run_pass(job, job.steps)
    except RuntimeError as error:
        is_full = any(sign in str(error) for sign in SIGNS_OF_A_FULL_DEVICE)
        if not (is_full or isinstance(error, torch.OutOfMemoryError)):
            raise
        return False
    return True


def pairs() -> Result:
    """Nanoseconds for a raw allocation and its free, through PyTorch and through the C library."""
    _library.load()
    with tempfile.TemporaryDirectory() as folder:
        source, built = Path(__file__).with_name("pairs.cpp"), f"{folder}/pairs.so"
        subprocess.run([*_shim.command_for(source), "-o", built], check=True)
        library = ctypes.CDLL(built)
    library.time_pair.restype = ctypes.c_double
    times = {}
    streams = {"created": torch.cuda.Stream(), "default": torch.cuda.default_stream()}
    for name, stream in streams.items():
        with torch.cuda.stream(stream):
            torch.empty(1, device="cuda")
            times[name] = {"torch": library.time_pair(False), "c": library.time_pair(True)}
    return times


def main() -> None:
    """Says when its imports are done, reads the arguments, and answers. All of that is JSON."""
    allocator, task = sys.argv[1:]
    if allocator == "vramp":
        vramp.torch.install()
    if (backend := torch.cuda.get_allocator_backend()) != BACKENDS.get(allocator, "native"):
        sys.exit(f"the allocator is {backend}, not {allocator}")
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    print("{}", file=answers, flush=True)
    if line := sys.stdin.readline():
        signal.alarm(SECONDS_FOR_A_TASK)
        torch.manual_seed(0)
        print(json.dumps(globals()[task](*json.loads(line))), file=answers, flush=True)
    # The next measurement waits for this process's memory, and not for Python's tidying.
    os._exit(0)


if __name__ == "__main__":
    main()
