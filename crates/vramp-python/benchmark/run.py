"""Runs real PyTorch jobs under vramp and under PyTorch's three allocators, and prints Markdown.

It needs a GPU of 80 GB to itself, 64 GiB of host memory, and transformers, peft, torchvision and torch_geometric.
The exit status is 1 if a run fails or a target is missed.
"""

import argparse
import json
import os
import subprocess
import sys
from collections.abc import Iterable
from pathlib import Path
from statistics import median, quantiles
from typing import Any

MIB, GIB = 1 << 20, 1 << 30
OURS, DEFAULT = BOTH = "vramp", "torch"
SETTINGS = {
    OURS: "",
    DEFAULT: "",
    "torch-expandable": "expandable_segments:True",
    "torch-async": "backend:cudaMallocAsync",
}
FINISHED, EXPANDABLE = "vramp-finished", "torch-expandable"
# The allocators that run the four-stream job once more, each with a limit as a multiple of its request.
STREAM_CASES = [(FINISHED, None), (OURS, 1.5), (EXPANDABLE, 1.5)]
NOT_INHERITED = ["PYTORCH_ALLOC_CONF", "VRAMP_CONF", "VRAMP_INSTALL"]
LORA, LORA_BATCH, FOUR_STREAMS = "lora_checkpointed", 4, "two_models_four_streams"
JOBS = ["gnn_sampled", "gpt2_fixed", "llama_varlen", "llm_generate", LORA, "moe_train"]
JOBS += ["resnet_multiscale", FOUR_STREAMS]
PARTS = ["jobs", "pairs", "digests", "batch", "streams"]

Runs = dict[str, list[dict[str, Any]]]
Target = tuple[str, str, str, bool]


class Worker:
    """A fresh process, which makes one measurement under one allocator."""

    def __init__(self, allocator: str, task: str) -> None:
        self.allocator, self.task = allocator, task
        self.arguments: tuple[object, ...] = ()
        variables = {name: it for name, it in os.environ.items() if name not in NOT_INHERITED}
        if allocator == FINISHED:
            allocator, variables["VRAMP_CONF"] = OURS, "reuse:finished"
        variables["PYTORCH_CUDA_ALLOC_CONF"] = SETTINGS[allocator]
        command = [sys.executable, str(Path(__file__).with_name("worker.py")), allocator, task]
        self.process = subprocess.Popen(
            command, env=variables, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
        )
        assert self.process.stdout
        self.answers = self.process.stdout

    def begin(self, *arguments: object) -> "Worker":
        """Starts the measurement."""
        self.arguments = arguments
        print(json.dumps(arguments), file=self.process.stdin, flush=True)
        return self

    def finish(self) -> Any:
        """Its result, or `None` if it failed. Its memory is free by then."""
        result = json.loads(self.answers.readline() or "null")
        self.process.wait()
        print(self.allocator, self.task, *self.arguments, result, file=sys.stderr, flush=True)
        return result


Crew = dict[tuple[str, str], list[Worker]]


def start(needs: Iterable[tuple[str, str]]) -> Crew:
    """Starts a worker for each allocator and task, and waits until no import can disturb a timing."""
    crew: Crew = {}
    for need in needs:
        crew.setdefault(need, []).append(Worker(*need))
    if not all(worker.answers.readline() for workers in crew.values() for worker in workers):
        sys.exit("a worker did not start")
    return crew


def table(title: str, header: Iterable[str], rows: Iterable[Iterable[str]]) -> None:
    """Prints one."""
    header = list(header)
    lines = [f"| {' | '.join(row)} |" for row in [header, *rows]]
    print(f"### {title}\n", lines[0], "|---" * len(header) + "|", *lines[1:], "", sep="\n")
    sys.stdout.flush()


def report_targets(targets: list[Target]) -> int:
    """Prints them, and returns the exit status."""
    rows = ([*row, "met" if is_met else "MISSED"] for *row, is_met in targets)
    table("Targets", ["Figure", "Target", "Measured", ""], rows)
    return int(not all(is_met for *_, is_met in targets))


def run_jobs(crew: Crew, options: argparse.Namespace, round: int, results: dict[str, Runs]) -> None:
    """Each job under each allocator, with another of them first each time."""
    allocators = list(SETTINGS)
    for job in options.jobs:
        runs = results.setdefault(job, {allocator: [] for allocator in allocators})
        first = (JOBS.index(job) + round) % len(allocators)
        for allocator in allocators[first:] + allocators[:first]:
            run = crew[allocator, "measure"].pop().begin(job, options.passes).finish()
            runs[allocator] += filter(None, [run])


def report_jobs(results: dict[str, Runs], rounds: int) -> list[Target]:
    """Prints memory and time."""
    targets, memory, in_use, times, firsts = [], [], [], [], []
    for job, runs in results.items():
        if any(len(it) < rounds for it in runs.values()):
            targets.append((f"{job} runs under every allocator", "yes", "no", False))
            continue
        requested = runs[DEFAULT][0]["requested"]
        reserved = {name: max(run["reserved"] for run in it) for name, it in runs.items()}
        steps = {name: [s * 1e3 for run in it for s in run["seconds"]] for name, it in runs.items()}
        ratios = [f"{it / requested:.3f}" for it in reserved.values()]
        memory.append([job, f"{requested / MIB:.0f}", *ratios])
        in_use.append([job, *(f"{it[0]['in_use'] / MIB:.0f}" for it in runs.values())])
        firsts.append([job, *(f"{it[0]['first'] * 1e3:.1f}" for it in runs.values())])
        # Quartiles, so that one slow pass of a peer excuses nothing.
        quartiles = {name: quantiles(it, method="inclusive") for name, it in steps.items()}
        spreads = [f"{mid:.2f} ± {(high - low) / 2:.2f}" for low, mid, high in quartiles.values()]
        times.append([job, *spreads])

        ours, (our_low, our_mid, _) = reserved.pop(OURS), quartiles.pop(OURS)
        if job == FOUR_STREAMS:
            share = ours / min(reserved.values())
            targets.append((f"{job}: reserved / the best peer's", "< 1", f"{share:.3f}", share < 1))
        else:
            excess = (ours - 1.02 * requested) / MIB
            figure = f"{job}: MiB beyond 1.02 x requested"
            targets.append((figure, "at most 192", f"{excess:.0f}", excess <= 192))
        _, best_mid, best_high = min(quartiles.values(), key=lambda it: it[1])
        slower = (our_mid / best_mid - 1) * 100
        is_met = slower <= 1 or our_low <= best_high
        figure = f"{job}: % slower than the best peer"
        targets.append((figure, "at most 1, or quartiles overlap", f"{slower:.1f}", is_met))
    table("Peak reserved / peak requested", ["Job", "Requested, MiB", *SETTINGS], memory)
    table("Device memory in use at the end, MiB", ["Job", *SETTINGS], in_use)
    table("Step time, ms", ["Job", *SETTINGS], times)
    table("Step time in the warm-up, ms", ["Job", *SETTINGS], firsts)
    return targets


def compare_pairs(crew: Crew) -> list[Target]:
    """Prints the time of a raw pair."""
    under_ours, under_default = (crew[it, "pairs"].pop().begin().finish() for it in BOTH)
    if not (under_ours and under_default):
        return [("The raw pairs run", "yes", "no", False)]
    streams = {"created": "a created stream", "default": "the default stream"}
    cases = [
        ("`vramp_malloc` + `vramp_free`", under_ours, "c"),
        ("PyTorch's raw pair, under vramp", under_ours, "torch"),
        ("PyTorch's raw pair", under_default, "torch"),
    ]
    rows = ([name, *(f"{times[it][way]:.0f}" for it in streams)] for name, times, way in cases)
    table("Raw alloc + free, ns", ["Case", *(f"On {it}" for it in streams.values())], rows)
    targets = []
    for key, stream in streams.items():
        factor = under_default[key]["torch"] / under_ours[key]["c"]
        figure = f"The C pair on {stream}, times faster than PyTorch's"
        targets.append((figure, "at least 5", f"{factor:.1f}", factor >= 5))
    return targets


def compare_digests(crew: Crew, jobs: list[str]) -> list[Target]:
    """Runs both side by side, since nothing is timed."""
    differing = []
    for job in jobs:
        left, right = (it.finish() for it in [crew[it, "digest"].pop().begin(job) for it in BOTH])
        differing += [job] * (left is None or left != right)
    figure = f"Of {len(jobs)} deterministic jobs, those that differ or fail"
    return [(figure, "none", ", ".join(differing) or "none", not differing)]


def find_batches(crew: Crew, run: dict[str, Any], cap: int) -> list[Target]:
    """Counts down from the largest batch whose requests alone, going by `run`, are within the cap."""
    per_sample = (run["requested"] - run["at_rest"]) / LORA_BATCH
    most = int((cap - run["at_rest"]) / per_sample)
    results = [crew[it, "largest_batch"].pop().begin(cap, most).finish() for it in SETTINGS]
    found = [str(result["batch"]) if result else "failed" for result in results]
    title = f"Largest batch of {LORA} in {cap // GIB} GiB"
    table(title, ["By requests alone", *SETTINGS], [[str(most), *found]])
    return [("The batches run", "yes", "no", False)] * ("failed" in found)


def compare_streams(crew: Crew, requested: int, passes: int) -> list[Target]:
    """Prints what the four-stream job needs when memory passes between streams, or is limited."""
    rows, targets = [], []
    for allocator, factor in STREAM_CASES:
        limit = factor and int(factor * requested)
        run = crew[allocator, "measure_limited"].pop().begin(FOUR_STREAMS, passes, limit).finish()
        figures = (
            [f"{run['reserved'] / requested:.3f}", f"{median(run['seconds']) * 1e3:.2f}"]
            if run
            else ["failed", ""]
        )
        rows.append([allocator, f"{factor} x" if factor else "none", *figures])
        if allocator != EXPANDABLE:
            figure = f"{FOUR_STREAMS} finishes under {allocator}, with the limit {rows[-1][1]}"
            targets.append((figure, "yes", "yes" if run else "no", bool(run)))
    header = ["Allocator", "Limit", "Reserved / requested", "Step, ms"]
    table(f"{FOUR_STREAMS} in less memory", header, rows)
    return targets


def main() -> int:
    """Returns the exit status."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", nargs="+", choices=JOBS, default=JOBS)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument(
        "--rounds", type=int, default=1, help="processes for each allocator and job"
    )
    parser.add_argument(
        "--passes", type=int, default=6, help="timed passes in each, after one more"
    )
    parser.add_argument("--cap-gib", type=int, default=40, help="for the largest batch")
    options = parser.parse_args()

    if min(options.rounds, options.passes) < 1 or options.rounds * options.passes < 2:
        parser.error("a spread needs at least two timed passes")
    for part, job in [("batch", LORA), ("streams", FOUR_STREAMS)]:
        if part in options.parts and not ("jobs" in options.parts and job in options.jobs):
            parser.error(f"the part {part} needs the part jobs, with {job}")
    needs = {
        "jobs": [(it, "measure") for it in SETTINGS] * len(options.jobs),
        "pairs": [(it, "pairs") for it in BOTH],
        "digests": [(it, "digest") for it in BOTH] * len(options.jobs),
        "batch": [(it, "largest_batch") for it in SETTINGS],
        "streams": [(it, "measure_limited") for it, _ in STREAM_CASES],
    }
    crew, targets = start(need for part in options.parts for need in needs[part]), []
    if "digests" in options.parts:
        targets += compare_digests(crew, options.jobs)
    if "pairs" in options.parts:
        targets += compare_pairs(crew)
    results: dict[str, Runs] = {}
    if "jobs" in options.parts:
        for round in range(options.rounds):
            run_jobs(start(needs["jobs"]) if round else crew, options, round, results)
        targets += report_jobs(results, options.rounds)
    if "batch" in options.parts and results[LORA][DEFAULT]:
        targets += find_batches(crew, results[LORA][DEFAULT][0], options.cap_gib * GIB)
    if "streams" in options.parts and results[FOUR_STREAMS][DEFAULT]:
        requested = results[FOUR_STREAMS][DEFAULT][0]["requested"]
        targets += compare_streams(crew, requested, options.passes)
    return report_targets(targets)


if __name__ == "__main__":
    sys.exit(main())
