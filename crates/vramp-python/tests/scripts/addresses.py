"""Saves where its tensors are, or puts tensors where an earlier run had them."""

import pickle
import sys
from pathlib import Path

import torch
from rig import MIB, empty, scribble, values

action, path = sys.argv[1], Path(sys.argv[2])
if action == "save":
    tensors = [empty(size) for size in [1024, 40 * MIB, 3 * MIB] * 6]
    del tensors[1::3]
    tensors.append(empty(200 * MIB))
    places = [(it.nbytes, it.data_ptr()) for it in tensors]
    path.write_bytes(pickle.dumps({"segments": torch.cuda.memory_snapshot(), "places": places}))
else:
    saved = pickle.loads(path.read_bytes())
    torch.cuda.init()
    torch.cuda.memory._restore_expandable_segments(saved["segments"], (0, 0))
    reserved, tensors = torch.cuda.memory_reserved(), []
    for size, address in saved["places"]:
        storage = torch.UntypedStorage(0, device="cuda")
        storage._resize_with_addr_(size, address)
        tensors.append(scribble(empty(0).set_(storage)))
    assert [(it.nbytes, it.data_ptr()) for it in tensors] == saved["places"]
    assert all(values(it) == {255} for it in tensors) and torch.cuda.memory_reserved() == reserved
    del tensors, storage
    torch.cuda.empty_cache()
    assert torch.cuda.memory_reserved() == 0
    print("same")
