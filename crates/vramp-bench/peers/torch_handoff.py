"""Hands CUDA tensors to another process with torch.multiprocessing.

Usage: torch_handoff.py WORDS WINDOW. Prints the hand-offs a second of the faster kind of queue.
"""

import sys
import time
from typing import Any

import torch
import torch.multiprocessing as mp

WARM_UP = 500
TIMED = 3000


def consume(tensors: Any, room: Any, reports: Any) -> None:
    wrong = torch.zeros((), dtype=torch.int64, device="cuda")
    for count in (WARM_UP, TIMED):
        for index in range(count):
            wrong += (tensors.get() != index).sum()
            room.release()
        reports.put(int(wrong))


def rate(kind: str, words: int, window: int) -> float:
    context = mp.get_context("spawn")
    tensors, reports = getattr(context, kind)(), context.SimpleQueue()
    room = context.Semaphore(window)
    consumer = context.Process(target=consume, args=(tensors, room, reports))
    consumer.start()
    for count in (WARM_UP, TIMED):
        start = time.perf_counter()
        for index in range(count):
            room.acquire()
            tensors.put(torch.full((words,), index, dtype=torch.int32, device="cuda"))
        if reports.get() != 0:
            sys.exit("a tensor was wrong")
        seconds = time.perf_counter() - start
    consumer.join()
    return TIMED / seconds


if __name__ == "__main__":
    words, window = map(int, sys.argv[1:])
    print(max(rate(kind, words, window) for kind in ("Queue", "SimpleQueue")))
