"""Times how a trainer hands 510 MiB of weights to an engine in another process, and prints Markdown.

Each allocator has its own pair of processes, and the pairs take turns. The exit status is 1 unless vramp
is the fastest, both by tensor and packed into one.
"""

import os
import sys
import time
from collections.abc import Callable
from multiprocessing.connection import Connection, Pipe
from statistics import median

import torch
import torch.multiprocessing  # It teaches pipes to send tensors.
import vramp
from run import EXPANDABLE, MIB, OURS, SETTINGS, table

TENSORS, SIZE, TURNS, CHUNKS = 170, 3 * MIB, 7, 4
ALLOCATORS = [OURS, "torch", EXPANDABLE]
WAYS = ["By tensor", "Packed"]
PHASES = ["In all", "Copying and sending", "Opening, copying and closing", "Freeing"]


def fork(serve: Callable[[Connection], None]) -> Connection:
    """Starts a process that serves a pipe, until the end that is returned here closes."""
    ours, theirs = Pipe()
    if os.fork() == 0:
        ours.close()
        try:
            serve(theirs)
        except EOFError:
            os._exit(0)
    theirs.close()
    return ours


def engine(trainer: Connection) -> None:
    """Copies each chunk that it is sent, and answers with the last byte."""
    weights = list(torch.empty(TENSORS, SIZE, dtype=torch.uint8, device="cuda"))
    while True:
        chunk = trainer.recv()
        for index, weight in enumerate(weights):
            weight.copy_(chunk[index])
        last = weights[-1][-1].item()
        del chunk
        trainer.send(last)


def hand_over(receiver: Connection, source: torch.Tensor, way: str) -> list[float]:
    """The milliseconds of each phase, for one chunk."""
    expected = source[-1, -1].add_(1).item()
    start = time.perf_counter()
    chunk = source.clone() if way == "Packed" else [row.clone() for row in source]
    receiver.send(chunk)
    sent = time.perf_counter()
    if receiver.recv() != expected:
        raise ValueError("the engine got other bytes")
    copied = time.perf_counter()
    del chunk
    torch.cuda.ipc_collect()
    end = time.perf_counter()
    return [1e3 * it for it in (end - start, sent - start, copied - sent, end - copied)]


def start_trainer(allocator: str) -> Connection:
    """A trainer with an engine. Told a way, it hands over some chunks and answers with their times."""

    def train(orders: Connection) -> None:
        if allocator == OURS:
            vramp.torch.install()
        torch._C._accelerator_setAllocatorSettings(SETTINGS[allocator])
        receiver = fork(engine)
        source = torch.zeros(TENSORS, SIZE, dtype=torch.uint8, device="cuda")
        while way := orders.recv():
            orders.send([hand_over(receiver, source, way) for _ in range(CHUNKS)])

    return fork(train)


def main() -> int:
    """Returns the exit status."""
    trainers = {allocator: start_trainer(allocator) for allocator in ALLOCATORS}
    is_fastest = True
    for way in WAYS:
        chunks: dict[str, list[list[float]]] = {allocator: [] for allocator in ALLOCATORS}
        for _ in range(TURNS):
            for allocator, trainer in trainers.items():
                trainer.send(way)
                chunks[allocator] += trainer.recv()
        medians = {name: list(map(median, zip(*it, strict=True))) for name, it in chunks.items()}
        rows = [
            [name, *(f"{it:.2f}" for it in [*medians[name], chunks[name][0][0]])] for name in chunks
        ]
        table(f"{way}, median ms a chunk", ["Allocator", *PHASES, "The first chunk"], rows)
        is_fastest &= min(medians, key=medians.__getitem__) == OURS
    return int(not is_fastest)


if __name__ == "__main__":
    sys.exit(main())
