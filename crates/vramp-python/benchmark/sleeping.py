"""Times sleeping and waking beside a plain pinned copy, and beside a baseline that works as vLLM's does.

It needs a GPU of 80 GB to itself and 64 GiB of host memory, and prints Markdown. The exit status is 1 if a
target is missed.
"""

import ctypes
import json
import subprocess
import sys
import time
from collections.abc import Callable
from functools import partial
from itertools import pairwise
from pathlib import Path
from statistics import median

import torch
import vramp
from run import GIB, MIB, Target, report_targets, table

# The tensors of a model with 8 billion parameters: 16 GiB in all.
WEIGHTS = [1024 * MIB] * 2 + [size * MIB for size in (48, 32, 224, 112, 32)] * 32
REPEATS, CYCLES = 3, 100


def call(name: str, *arguments: object) -> None:
    """Calls the driver. Numbers are passed as 64 bits."""
    wide = [ctypes.c_uint64(it) if isinstance(it, int) else it for it in arguments]
    if status := getattr(ctypes.CDLL("libcuda.so.1"), name)(*wide):
        raise RuntimeError(f"{name} has failed with {status}")


def get(name: str, *arguments: object) -> int:
    """Calls a function of the driver whose first argument is the place for its result."""
    result = ctypes.c_uint64()
    call(name, ctypes.byref(result), *arguments)
    return result.value


def seconds(action: Callable[[], object]) -> float:
    """How long it takes, with the work that it queues."""
    torch.cuda.synchronize()
    start = time.perf_counter()
    action()
    torch.cuda.synchronize()
    return time.perf_counter() - start


class Baseline:
    """Each tensor is a segment of its own. A sleep pins and copies one at a time, and keeps the backup."""

    def __init__(self) -> None:
        self.sizes = {get("cuMemAddressReserve", size, 0, 0, 0): size for size in WEIGHTS}
        self.pages: dict[int, int] = {}
        self.backups: dict[int, int] = {}
        self.wake()

    def sleep(self) -> None:
        """Returns the segments."""
        for address, size in self.sizes.items():
            self.backups[address] = self.backups.get(address) or get("cuMemHostAlloc", size, 0)
            call("cuMemcpyDtoH_v2", self.backups[address], address, size)
            call("cuMemUnmap", address, size)
            call("cuMemRelease", self.pages[address])

    def wake(self) -> None:
        """Gets them."""
        # Pinned memory on device 0, and access for that device to read and write.
        properties, access = (ctypes.c_int * 8)(1, 0, 1, 0), (ctypes.c_int * 3)(1, 0, 3)
        for address, size in self.sizes.items():
            self.pages[address] = get("cuMemCreate", size, properties, 0)
            call("cuMemMap", address, size, 0, self.pages[address], 0)
            call("cuMemSetAccess", address, size, access, 1)
            if self.backups:
                call("cuMemcpyHtoD_v2", address, self.backups[address], size)


def plain_copies() -> tuple[float, float]:
    """The seconds that the weights' bytes take out and in, between plain memory and the driver's pinned."""
    device, host = get("cuMemAlloc_v2", 2 * GIB), get("cuMemHostAlloc", 2 * GIB, 0)

    def copy(name: str, to: int, source: int) -> None:
        for _ in range(sum(WEIGHTS) // (2 * GIB)):
            call(name, to, source, 2 * GIB, 0)

    out = seconds(lambda: copy("cuMemcpyDtoHAsync_v2", host, device))
    back = seconds(lambda: copy("cuMemcpyHtoDAsync_v2", device, host))
    call("cuMemFree_v2", device)
    call("cuMemFreeHost", host)
    return out, back


def fill(tag: str, sizes: list[int], backup: bool) -> list[torch.Tensor]:
    """Tensors in a region, each of which holds its index."""
    with vramp.region(tag, backup):
        return [
            torch.full((it // 4,), index, dtype=torch.int32, device="cuda")
            for index, it in enumerate(sizes)
        ]


def cycle(tag: str, keep_pinned: bool = False) -> tuple[float, float]:
    """The seconds of a sleep and of a wake."""
    return seconds(lambda: vramp.sleep(tag, keep_pinned=keep_pinned)), seconds(
        lambda: vramp.wake(tag)
    )


def medians(measure: Callable[[], tuple[float, float]]) -> tuple[float, float]:
    """Of each of its two figures."""
    first, second = zip(*(measure() for _ in range(REPEATS)), strict=True)
    return median(first), median(second)


class HeapFigures(ctypes.Structure):
    """glibc's `mallinfo2`."""

    _fields_ = tuple(
        (name, ctypes.c_size_t)
        for name in [
            "arena",
            "ordblks",
            "smblks",
            "hblks",
            "hblkhd",
            "usmblks",
            "fsmblks",
            "uordblks",
            "fordblks",
            "keep",
        ]
    )


def host_mib() -> tuple[float, float]:
    """What is resident, and what of the C heap is in use, once a backup that is being returned has gone.

    The heap keeps freed memory in an arena for each thread that copies. That is no leak, so it is trimmed first.
    """
    time.sleep(0.3)
    libc = ctypes.CDLL(None)
    libc.malloc_trim(0)
    libc.mallinfo2.restype = HeapFigures
    heap, pages = libc.mallinfo2(), int(Path("/proc/self/statm").read_text().split()[1])
    return pages * 4096 / MIB, (heap.uordblks + heap.hblkhd) / MIB


def count_leaks() -> list[Target]:
    """Cycles 500 MiB, and compares the driver's free memory and the process's host memory."""
    tensors = fill("cycled", [20 * MIB] * 25 + [1024] * 100, backup=True)
    cycle("cycled")
    awake, host = torch.cuda.mem_get_info()[0], [host_mib()]
    for _ in range(3):
        for _ in range(CYCLES):
            cycle("cycled")
        host.append(host_mib())
    lost = (awake - torch.cuda.mem_get_info()[0]) / MIB
    added = [[now - then for then, now in zip(*it, strict=True)] for it in pairwise(host)]
    rows = (
        [f"{CYCLES * (at + 1)}", *(f"{it:.2f}" for it in both)] for at, both in enumerate(added)
    )
    table(f"Host MiB added by each {CYCLES} cycles", ["Up to", "Resident", "Heap in use"], rows)
    held = vramp.regions()["cycled"].reserved_bytes
    vramp.sleep("cycled")
    share = (torch.cuda.mem_get_info()[0] - awake) / held
    del tensors
    grown = max(added[-1])
    return [
        (
            "Asleep, what the driver has got back / what the region held",
            "at least 1",
            f"{share:.3f}",
            share >= 1,
        ),
        (f"Device MiB lost in {3 * CYCLES} cycles", "0", f"{lost:.0f}", lost <= 0),
        (f"Host MiB added by the last {CYCLES}", "under 1", f"{grown:.2f}", grown < 1),
    ]


def run_example() -> Target:
    """Training and generation in turns."""
    example = Path(__file__).parents[1] / "examples" / "alternate.py"
    peaks = json.loads(subprocess.check_output([sys.executable, example]))
    ratio = peaks["peak_reserved_gib"] / peaks["peak_requested_gib"]
    return (
        "The example: peak reserved / peak requested and awake",
        "at most 1.03",
        f"{ratio:.3f}",
        ratio <= 1.03,
    )


def main() -> int:
    """Returns the exit status."""
    vramp.torch.install()
    weights = fill("weights", WEIGHTS, backup=True)
    out, back = plain_copies()
    times = {"A plain pinned copy": (out, back), "vramp, first": cycle("weights")}
    times["vramp, later"] = medians(lambda: cycle("weights"))
    times["vramp, first to keep the backup"] = cycle("weights", keep_pinned=True)
    times["vramp, with a kept backup"] = medians(lambda: cycle("weights", keep_pinned=True))
    is_whole = all(bool((tensor == index).all()) for index, tensor in enumerate(weights))
    vramp.release_backups()
    del weights
    torch.cuda.empty_cache()
    for tag, size in [
        ("60 GiB with no backup, in tensors of 1 GiB", GIB),
        ("60 GiB with no backup, in tensors of 64 MiB", 64 * MIB),
    ]:
        cache = fill(tag, [size] * (60 * GIB // size), backup=False)
        times[tag] = medians(partial(cycle, tag))
        del cache
        torch.cuda.empty_cache()
    slowest = max(max(both) for name, both in times.items() if name.startswith("60 GiB"))
    targets = [*count_leaks(), run_example()]
    baseline = Baseline()
    for name in ("Baseline, first", "Baseline, later"):
        times[name] = seconds(baseline.sleep), seconds(baseline.wake)

    rows = ([name, *(f"{it * 1e3:.0f}" for it in both)] for name, both in times.items())
    table("16 GiB of weights, ms", ["Case", "Sleep", "Wake"], rows)
    for figure, ratio in [
        ("Waking / a plain copy", times["vramp, later"][1] / back),
        ("Waking from a kept backup / the same", times["vramp, with a kept backup"][1] / back),
        ("Sleeping into a kept backup / the same", times["vramp, with a kept backup"][0] / out),
    ]:
        targets.append((figure, "at most 1.15", f"{ratio:.2f}", ratio <= 1.15))
    factor = times["Baseline, first"][0] / times["vramp, first"][0]
    targets.append(
        (
            "The first sleep, times as fast as the baseline",
            "at least 5",
            f"{factor:.1f}",
            factor >= 5,
        )
    )
    targets.append(
        ("60 GiB with no backup, the slower way, s", "under 0.2", f"{slowest:.3f}", slowest < 0.2)
    )
    targets.append(
        ("The weights are unchanged after waking", "yes", "yes" if is_whole else "no", is_whole)
    )
    return report_targets(targets)


if __name__ == "__main__":
    sys.exit(main())
