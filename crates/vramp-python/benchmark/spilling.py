"""Trains with AdamW in less memory than the job needs, and prints Markdown.

It needs a GPU of 80 GB to itself and 16 GiB of host memory. The exit status is 1 if a target is missed.
"""

import argparse
import gc
import json
import os
import subprocess
import sys
import time
from dataclasses import dataclass
from statistics import median
from typing import Any

import torch
import vramp
from run import GIB, NOT_INHERITED, Target, report_targets, table
from torch import nn

WIDTH, BLOCKS = 2048, 16
# A batch is counted in sequences of this many tokens.
SEQUENCE, BATCH, STEPS = 2048, 6, 8
SPILL_GIB, CAP_GIB = 8, 40
ALLOCATORS = {
    "vramp": {"VRAMP_INSTALL": "1"},
    "vramp with spill": {"VRAMP_INSTALL": "1", "VRAMP_CONF": f"spill:{SPILL_GIB}GiB"},
    "PyTorch, expandable segments": {"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"},
}


@dataclass
class Run:
    """One training run."""

    milliseconds: list[float]
    losses: list[float]
    peak_requested: int
    peak_spilled: int

    @property
    def step(self) -> float:
        """The usual step, after the first two have made the optimizer's state and the layout."""
        return median(self.milliseconds[2:])


def train(batches: list[int], fused: bool = False) -> tuple[list[float], list[float]]:
    """Each step's milliseconds and loss. This is the script, which knows nothing of vramp."""
    torch.manual_seed(0)
    with torch.device("cuda"):
        blocks = nn.ModuleList(
            nn.Sequential(
                nn.LayerNorm(WIDTH),
                nn.Linear(WIDTH, 4 * WIDTH),
                nn.GELU(),
                nn.Linear(4 * WIDTH, WIDTH),
            )
            for _ in range(BLOCKS)
        )
    optimizer = torch.optim.AdamW(blocks.parameters(), lr=1e-5, fused=fused or None)
    milliseconds, losses = [], []
    for batch in batches:
        start, hidden = time.perf_counter(), torch.randn(batch * SEQUENCE, WIDTH, device="cuda")
        with torch.autocast("cuda", torch.bfloat16):
            for block in blocks:
                hidden = hidden + block(hidden)
        loss = hidden.square().mean()
        del hidden
        torch.autograd.backward(loss)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
        milliseconds.append((time.perf_counter() - start) * 1e3)
    return milliseconds, losses


def measure(batches: list[int], limit: float | None = None, fused: bool = False) -> Run:
    """Starts from an empty cache."""
    gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    torch.cuda.set_per_process_memory_fraction(
        limit / torch.cuda.mem_get_info()[1] if limit else 1.0
    )
    milliseconds, losses = train(batches, fused)
    requested = torch.cuda.memory_stats()["requested_bytes.all.peak"]
    return Run(milliseconds, losses, requested, vramp.spill_stats().peak_spilled_bytes)


def bus_milliseconds_per_gib() -> float:
    """Of one pinned copy each way."""
    host, device = torch.empty(GIB // 4, pin_memory=True), torch.empty(GIB // 4, device="cuda")
    times = []
    for _ in range(3):
        torch.cuda.synchronize()
        start = time.perf_counter()
        device.copy_(host)
        host.copy_(device)
        times.append((time.perf_counter() - start) * 1e3)
    return min(times)


def too_large() -> list[Target]:
    """A job that needs 1.25 times the limit at every step."""
    bus, rows = bus_milliseconds_per_gib(), []
    targets: list[Target] = []
    for name, fused in [("AdamW", False), ("AdamW, fused", True)]:
        resident = measure([BATCH] * STEPS, fused=fused)
        limit, shortfall = resident.peak_requested / 1.25, resident.peak_requested / 5 / GIB
        marked = measure([BATCH] * STEPS, limit, fused)
        vramp.torch.set_optimizer_state_cold(False)
        newest = measure([BATCH] * 4, limit, fused)
        vramp.torch.set_optimizer_state_cold(True)
        times = resident.step, shortfall * bus, marked.step, newest.step
        sizes = resident.peak_requested / GIB, shortfall, marked.peak_spilled / GIB
        rows.append([name, *(f"{it:.2f}" for it in sizes), *(f"{it:.0f}" for it in times)])
        factor = (marked.step - resident.step) / (shortfall * bus)
        is_same = resident.losses == marked.losses and resident.losses[:4] == newest.losses
        targets += [
            (f"{name}: added time / the bus's", "at most 1.5", f"{factor:.2f}", factor <= 1.5),
            (f"{name}: the same losses to the bit", "yes", "yes" if is_same else "no", is_same),
            (
                f"{name}: bytes spilled with room",
                "0",
                str(resident.peak_spilled),
                not resident.peak_spilled,
            ),
        ]
    sizes_header = ["Needed, GiB", "Shortfall", "Spilled"]
    times_header = ["Resident, ms", "Shortfall both ways", "State spills", "Newest block spills"]
    table("A job that needs 1.25 x the limit", ["Optimizer", *sizes_header, *times_header], rows)
    return targets


def spike() -> list[Target]:
    """A job that fits, but for one batch that needs 1.25 times the limit."""
    long, usual = 2 * BATCH, [BATCH] * STEPS
    limit = measure([long] * 2).peak_requested / 1.25
    run = measure([*usual, long, *usual, long], limit)
    before, (first, *after, second) = median(run.milliseconds[2:STEPS]), run.milliseconds[STEPS:]
    header = [
        "Before",
        "The long batch",
        "One step later",
        "Two",
        "From two on",
        "The long batch again",
    ]
    times = before, first, after[0], after[1], median(after[1:]), second
    table("One batch that needs 1.25 x the limit, ms", header, [[f"{it:.1f}" for it in times]])
    slower = (median(after[1:]) / before - 1) * 100
    return [("From two steps after the spike, % slower", "at most 2", f"{slower:.1f}", slower <= 2)]


def largest_batches(with_spill: bool) -> dict[str, Any]:
    """The step with no limit, and within the cap the step of the largest batches that finish."""
    fitting = measure([BATCH] * 3 * STEPS)
    per_sequence = (measure([2 * BATCH] * 2).peak_requested - fitting.peak_requested) / BATCH
    rooms = {"on the GPU": CAP_GIB * GIB}
    if with_spill:
        state = 2 * 4 * BLOCKS * 8 * WIDTH * WIDTH
        rooms = {
            "with its state spilled": CAP_GIB * GIB + state,
            "at all": (CAP_GIB + SPILL_GIB) * GIB,
        }
    found = {}
    for name, room in rooms.items():
        for batch in range(BATCH + int((room - fitting.peak_requested) / per_sequence), 0, -1):
            try:
                found[name] = batch, measure([batch] * 3, CAP_GIB * GIB).step
                break
            except torch.OutOfMemoryError:
                continue
    return {"step": fitting.step, "batches": found}


PARTS = {"too_large": too_large, "spike": spike}


def under(allocator: str, *tasks: str) -> Any:
    """The result of this file's tasks in a fresh process, which prints its own tables."""
    variables = {name: it for name, it in os.environ.items() if name not in NOT_INHERITED}
    command = [sys.executable, __file__, "--worker", *tasks]
    output = subprocess.check_output(command, env=variables | ALLOCATORS[allocator], text=True)
    *tables, result = output.splitlines()
    print(*tables, sep="\n", flush=True)
    return json.loads(result)


def compare_batches() -> list[Target]:
    """Under each allocator."""
    results = {name: under(name, "batches") for name in ALLOCATORS}
    rows = (
        [name, where, str(batch), f"{step:.0f}", f"{batch * SEQUENCE / step:.1f}"]
        for name, result in results.items()
        for where, (batch, step) in result["batches"].items()
    )
    header = ["Allocator", "Largest that finishes", "Sequences", "Step, ms", "Tokens a ms"]
    table(f"The largest batch in {CAP_GIB} GiB", header, rows)
    slower = (results["vramp with spill"]["step"] / results["vramp"]["step"] - 1) * 100
    return [("A job that fits, % slower with spill on", "at most 1", f"{slower:.1f}", slower <= 1)]


def main() -> int:
    """Returns the exit status."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--worker", action="store_true", help=argparse.SUPPRESS)
    parser.add_argument("parts", nargs="*", default=[*PARTS, "batches"])
    options = parser.parse_args()
    own = [part for part in options.parts if part != "batches"]
    if unknown := set(own) - set(PARTS):
        parser.error(f"there is no part {unknown.pop()}: expected too_large, spike or batches")
    if not options.worker:
        targets = under("vramp with spill", *own) if own else []
        return report_targets(targets + (compare_batches() if "batches" in options.parts else []))
    if os.environ.get("VRAMP_INSTALL"):
        vramp.torch.install()
    if own:
        print(json.dumps([target for part in own for target in PARTS[part]()]))
    else:
        print(json.dumps(largest_batches(vramp.spill_stats().limit_bytes > 0)))
    return 0


if __name__ == "__main__":
    sys.exit(main())
