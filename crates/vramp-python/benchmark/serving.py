"""Runs the example server on vramp and on plain cudarc, and prints Markdown.

It needs the first GPU to itself, and NVRTC. The exit status is 1 if vramp's is behind, or the answers differ.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

from run import Target, report_targets, table
from running import MIB, Command, Nvml

SESSIONS, TURNS, COUNT = 4, 3, 150
FIGURES = {"Tokens a second": 1, "Load time, s": -1, "Peak memory, MiB": -1}


def converse(command: Command) -> tuple[float, float, list[list[int]]]:
    """The tokens a second, the seconds until it is ready, and what each session has said in the end."""
    start = time.perf_counter()
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    ) as server:
        assert server.stdin and server.stdout
        server.stdout.readline()
        ready, talks = time.perf_counter(), [[it] for it in range(SESSIONS)]
        for _ in range(TURNS):
            for session, talk in enumerate(talks):
                request = {"session": session, "prompt": [*talk, session], "count": COUNT}
                print(json.dumps(request), file=server.stdin, flush=True)
            for _ in talks:
                answer = json.loads(server.stdout.readline())["answer"]
                talks[answer["session"]] = answer["tokens"]
        speed = SESSIONS * TURNS * COUNT / (time.perf_counter() - ready)
        server.communicate()
    return speed, ready - start, talks


def peak_mib(command: Command) -> float:
    """Of the whole device, in a run that is not timed and is the warm-up too."""
    _, peak_bytes = Nvml().watch(lambda: converse(command))
    return peak_bytes / MIB


def main() -> int:
    """Returns the exit status."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("programs", type=Path, help="the folder with the example's two programs")
    parser.add_argument("--rounds", type=int, default=5, help="timed runs of each")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        model, server = Path(folder, "model"), options.programs / "llm-server"
        subprocess.check_call([server, "make-model", model])
        commands: list[Command] = [[server, "serve", model], [f"{server}-on-cudarc", model]]
        peaks = [peak_mib(it) for it in commands]
        runs: list[list[tuple[float, float, list[list[int]]]]] = [[], []]
        for turn in range(options.rounds):
            for which in (turn % 2, 1 - turn % 2):
                runs[which].append(converse(commands[which]))
    ours, theirs = (
        [[it[0] for it in own], [it[1] for it in own], [peak]]
        for own, peak in zip(runs, peaks, strict=True)
    )
    is_same = all(it[2] == runs[0][0][2] for own in runs for it in own)
    targets: list[Target] = [("Answers", "the same", "the same" if is_same else "differ", is_same)]
    rows = []
    for (name, better), own, other in zip(FIGURES.items(), ours, theirs, strict=True):
        rows.append(
            [name, *(f"{median(it):.2f} ({min(it):.2f} to {max(it):.2f})" for it in (own, other))]
        )
        is_met = max(it * better for it in own) >= min(it * better for it in other)
        wanted = f"at {'least' if better > 0 else 'most'} 1, or the ranges overlap"
        targets.append((f"{name}, ratio", wanted, f"{median(own) / median(other):.3f}", is_met))
    table("The example server", ["Figure", "vramp", "Plain cudarc"], rows)
    return report_targets(targets)


if __name__ == "__main__":
    sys.exit(main())
