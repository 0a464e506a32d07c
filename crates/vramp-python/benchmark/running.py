"""Runs unchanged programs alone and under `vramp run`, and prints Markdown.

It needs the first GPU to itself, nvcc, and the command `vramp`. The exit status is 1 if a program's
output differs, or a target is missed.
"""

import argparse
import ctypes
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from statistics import median
from typing import TypeVar

from run import Target, report_targets, table

MIB = 1 << 20
Command = list[str | Path]
T = TypeVar("T")


@dataclass
class Run:
    """What one run of a program has given."""

    output: str
    seconds: dict[str, float]
    peak_bytes: int
    served: int
    passed: int


class Nvml:
    """Sees a program's memory from outside, as other users of the GPU do."""

    def __init__(self) -> None:
        self.library, self.device = ctypes.CDLL("libnvidia-ml.so.1"), ctypes.c_void_p()
        self.library.nvmlInit_v2()
        self.library.nvmlDeviceGetHandleByIndex_v2(0, ctypes.byref(self.device))

    def used_bytes(self) -> int:
        """Of the whole device."""
        total_free_used = (ctypes.c_uint64 * 3)()
        if status := self.library.nvmlDeviceGetMemoryInfo(self.device, total_free_used):
            raise OSError(f"NVML has given the error {status}")
        return int(total_free_used[2])

    def watch(self, work: Callable[[], T]) -> tuple[T, int]:
        """What `work` returns, and the most bytes that were in use meanwhile beyond those before."""
        peak = before = self.used_bytes()
        with ThreadPoolExecutor() as threads:
            running = threads.submit(work)
            while not running.done():
                peak = max(peak, self.used_bytes())
                time.sleep(0.002)
        return running.result(), peak - before


def run(command: Command, nvml: Nvml | None = None) -> Run:
    """Asking NVML can hold up the driver, so a run is either timed or has its memory read."""
    work = partial(subprocess.run, command, capture_output=True, text=True)
    ended, peak_bytes = nvml.watch(work) if nvml else (work(), 0)
    if ended.returncode:
        raise RuntimeError(f"{command} has failed:\n{ended.stderr}")
    seconds = re.findall(r"^seconds(.*): (\S+)$", ended.stderr, re.MULTILINE)
    calls = re.findall(r"^  [a-z-]+ +(\d+) +(\d+)$", ended.stderr, re.MULTILINE)
    served, passed = (sum(int(row[column]) for row in calls) for column in (0, 1))
    parts = {part: float(it) for part, it in seconds}
    return Run(ended.stdout, parts, peak_bytes, served, passed)


def build(sources: Path, folder: Path) -> dict[str, Command]:
    """The programs by name, but for those in Rust."""
    nvcc: Command = ["nvcc", "-O2", "-arch=native", sources / "on_thrust.cu"]
    compilers: dict[str, Command] = {
        "pairs": ["cc", "-O2", sources / "pairs.c"],
        "thrust_static": [*nvcc, "-cudart=static"],
        "thrust_shared": [*nvcc, "-cudart=shared"],
    }
    with ThreadPoolExecutor() as threads:
        commands = ([*it, "-o", folder / name] for name, it in compilers.items())
        list(threads.map(subprocess.check_call, commands))
    programs: dict[str, Command] = {name: [folder / name] for name in compilers}
    return programs | {it.stem: [sys.executable, it] for it in sorted(sources.glob("on_*.py"))}


def compare(name: str, command: Command, rounds: int) -> tuple[list[list[str]], list[Target]]:
    """The program's rows and its targets. The runs that read the memory are the warm-up too."""
    alone = [run(command, Nvml())]
    under = [run(["vramp", "run", "--summary", "--", *command], Nvml())]
    for _ in range(rounds):
        alone.append(run(command))
        under.append(run(["vramp", "run", "--", *command]))
    is_same = len({it.output for it in alone + under}) == 1
    mib_alone, mib_under = alone[0].peak_bytes / MIB, under[0].peak_bytes / MIB
    allowed, served = mib_alone * 1.02 + 64, under[0].served
    targets: list[Target] = [
        (f"{name}, output", "the same", "the same" if is_same else "differs", is_same),
        (f"{name}, calls served", "any", str(served), served > 0),
        (f"{name}, MiB", f"at most {allowed:.0f}", f"{mib_under:.0f}", mib_under <= allowed),
    ]
    least = {"pairs": 10, "thrust_static": 1.5, "thrust_shared": 1.5}.get(name, 1 / 1.02)
    rows = []
    for part in alone[0].seconds:
        ms = [median(it.seconds[part] for it in runs[1:]) * 1e3 for runs in (alone, under)]
        figures = (f"{it:.0f}" for it in (*ms, mib_alone, mib_under, served, under[0].passed))
        rows.append([name + part, *figures])
        speed = ms[0] / ms[1]
        wanted = f"at least {least:.2f}"
        targets.append((f"{name}{part}, times as fast", wanted, f"{speed:.2f}", speed >= least))
    return rows, targets


def main() -> int:
    """Returns the exit status."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sources", type=Path, help="crates/vramp-stand-in/tests/programs")
    parser.add_argument("built", type=Path, nargs="*", help="the programs of its folder `rust`")
    parser.add_argument("--rounds", type=int, default=3, help="timed runs of each, both ways")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        programs = build(options.sources, Path(folder))
        programs |= {it.name: [it.absolute()] for it in options.built}
        results = [compare(name, it, options.rounds) for name, it in programs.items()]
    header = [
        "Program",
        "Alone, ms",
        "vramp, ms",
        "Alone, MiB",
        "vramp, MiB",
        "Served",
        "Passed on",
    ]
    table("Unchanged programs", header, (row for rows, _ in results for row in rows))
    return report_targets([target for _, targets in results for target in targets])


if __name__ == "__main__":
    sys.exit(main())
