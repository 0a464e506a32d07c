"""Runs seeded programs under PyTorch's allocator and under vramp, on a GPU or the simulator.

The programs are right by the rules of PyTorch's allocator, and not by the luck of its layout. So one
that goes wrong under PyTorch shows a mistake in those rules, and one that goes wrong under vramp
alone shows a fault of vramp. Either makes the exit status 1.
"""

import argparse
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import version
from subprocess import PIPE, Popen
from tempfile import TemporaryFile

from vramp._releases import release_of

from differential.generator import FEATURES, generate

ALLOCATORS = ["native", "vramp"]
RELEASE = release_of(version("torch"))
# From 2.13 PyTorch's allocator notices a capture only while its stream is current, so work on other
# streams can break it.
BEYOND_THE_RULES = ["beside_capture"] if RELEASE >= (2, 13) else []
# In 2.13 `capture_begin` itself does such work: it allocates, which records and queries events.
BEYOND_THE_RULES += ["events_at_capture"] if RELEASE == (2, 13) else []
NOT_INHERITED = ["PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF", "VRAMP_INSTALL"]
PROGRESS_EVERY = 100


def outcomes_of(command, environment):
    """A worker's lines as it prints them, and one more if it crashes."""
    with TemporaryFile("w+") as errors:
        with Popen(command, env=environment, stdout=PIPE, stderr=errors, text=True) as worker:
            yield from (line.rstrip("\n") for line in worker.stdout)
        if worker.returncode != 0:
            errors.seek(0)
            yield f"the process ends with {worker.returncode}: {errors.read()[-300:]!r}"


def run(allocator, seeds, options):
    """Each seed's outcome. A worker that meets a difference is replaced, so many times."""
    environment = {name: it for name, it in os.environ.items() if name not in NOT_INHERITED}
    outcomes = []
    while (left := seeds[len(outcomes) :]) and len(outcomes) - outcomes.count(
        "right"
    ) < options.most_wrong:
        command = [
            sys.executable,
            "-m",
            "differential.worker",
            allocator,
            ",".join(options.without),
        ]
        command += map(str, left)
        for outcome in outcomes_of(command, environment):
            outcomes.append(outcome)
            # At once, so that a long run that is cut short still says how far it came.
            if outcome != "right" or len(outcomes) % PROGRESS_EVERY == 0:
                progress = f"{len(outcomes)} run from seed {seeds[0]}, the last: {outcome}"
                sys.stderr.write(f"{allocator}: {progress}\n")
    return dict(zip(seeds, outcomes))


def main():
    parser = argparse.ArgumentParser(prog="python -m differential", description=__doc__)
    parser.add_argument("--first", type=int, default=1, help="the first seed")
    parser.add_argument("--programs", type=int, default=10_000)
    parser.add_argument("--processes", type=int, default=1, help="for each allocator")
    parser.add_argument("--allocators", nargs="+", choices=ALLOCATORS, default=ALLOCATORS)
    parser.add_argument("--most-wrong", type=int, default=5, help="after which a process gives up")
    parser.add_argument("--without", nargs="+", choices=FEATURES, default=[])
    parser.add_argument("--show", action="store_true", help="print the first program, and run none")
    options = parser.parse_args()
    options.without += BEYOND_THE_RULES
    if options.show:
        print(
            *(
                f"{index}: {it}"
                for index, it in enumerate(generate(options.first, options.without))
            ),
            sep="\n",
        )
        return 0
    seeds = range(options.first, options.first + options.programs)
    share = -(-len(seeds) // options.processes)
    shares = [seeds[start : start + share] for start in range(0, len(seeds), share)]
    with ThreadPoolExecutor(len(options.allocators) * len(shares)) as threads:
        runs = {
            it: [threads.submit(run, it, part, options) for part in shares]
            for it in options.allocators
        }
    outcomes = {name: [it for part in runs[name] for it in part.result().items()] for name in runs}
    right = 0
    for allocator, results in outcomes.items():
        wrong = [f"seed {seed}, {allocator}: {it}" for seed, it in results if it != "right"]
        print(
            *wrong, f"{allocator}: {len(results) - len(wrong)} right, {len(wrong)} wrong", sep="\n"
        )
        right += len(results) - len(wrong)
    return int(right < len(options.allocators) * len(seeds))


sys.exit(main())
