"""Obeys pickled orders on its standard input, with or without vramp, and prints each answer."""

import pickle
import sys

import torch
from rig import scribble, values
from torch.multiprocessing.reductions import rebuild_cuda_tensor

held = []
while order := sys.stdin.readline().strip():
    if order == "drop":
        held.clear()
        print("dropped", flush=True)
        continue
    try:
        held.append(rebuild_cuda_tensor(*pickle.loads(bytes.fromhex(order))))
    except RuntimeError as error:
        print(str(error).splitlines()[0], flush=True)
        continue
    found = values(held[-1])
    scribble(held[-1])
    torch.cuda.synchronize()
    print(found, flush=True)
