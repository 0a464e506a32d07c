"""Runs the example server on vramp and on plain cudarc, and prints Markdown.

It needs the first GPU to itself, and NVRTC. The exit status is 1 if vramp's is behind, or the answers differ.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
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
    nvml = Nvml()
    peak = before = nvml.used_bytes()
    with ThreadPoolExecutor() as threads:
        running = threads.submit(converse, command)
        while not running.done():
            peak = max(peak, nvml.used_bytes())
            time.sleep(0.002)
    running.result()
    return (peak - before) / MIB


def main() -> int:
    """Returns the exit status."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("programs", type=Path, help="the folder with the example's two programs")
    parser.add_argument("--rounds", type=int, default=3, help="timed runs of each")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        model, server = Path(folder, "model"), options.programs / "llm-server"
        subprocess.check_call([server, "make-model", model])
        commands: list[Command] = [[server, "serve", model], [f"{server}-on-cudarc", model]]
        peaks = [peak_mib(it) for it in commands]
        rounds = [[converse(it) for it in commands] for _ in range(options.rounds)]
    runs = list(zip(*rounds, strict=True))
    ours, theirs = (
        [median(it[0] for it in own), median(it[1] for it in own), peak]
        for own, peak in zip(runs, peaks, strict=True)
    )
    figures = list(zip(FIGURES.items(), ours, theirs, strict=True))
    rows = ([name, f"{own:.2f}", f"{other:.2f}"] for (name, _), own, other in figures)
    table("The example server", ["Figure", "vramp", "Plain cudarc"], rows)
    is_same = all(it[2] == runs[0][0][2] for own in runs for it in own)
    targets: list[Target] = [("Answers", "the same", "the same" if is_same else "differ", is_same)]
    for (name, better), own, other in figures:
        wanted = "at least 1" if better > 0 else "at most 1"
        targets.append(
            (f"{name}, ratio", wanted, f"{own / other:.3f}", (own - other) * better >= 0)
        )
    return report_targets(targets)


if __name__ == "__main__":
    sys.exit(main())
