"""Makes the calls of SGLang and of slime, on the package that the argument names."""

import importlib
import os
import sys
import tempfile
import threading

# Before PyTorch, so that it is the package's own import which installs vramp.
package = importlib.import_module(sys.argv[1])

import torch
from rig import MIB, filled, values

saver, SIZE = package.torch_memory_saver, 20 * MIB
saver.hook_mode = "preload"


def pause(tag, size):
    free = torch.cuda.mem_get_info()[0]
    saver.pause(tag)
    gained = torch.cuda.mem_get_info()[0] - free
    assert gained >= size, f"{tag}: {gained} bytes were freed, of {size}"


def as_sglang():
    saver.set_disk_backup_dir(tempfile.mkdtemp())
    with saver.region(tag="weights", enable_cpu_backup=True):
        weights = filled(SIZE, 1)
    with saver.region(tag="weights", enable_disk_backup=True):
        on_disk = filled(SIZE, 2)
    with saver.region(tag="kv_cache"):
        cache = filled(SIZE, 3)
    graph = torch.cuda.CUDAGraph()
    with saver.cuda_graph(cuda_graph=graph, pool=None, stream=None, tag="cuda_graph"):
        output = weights.clone()
    assert saver.enabled and saver.get_cpu_backup(weights) is None
    # The first sleep makes a stream, for which the driver may take a page once.
    pause("kv_cache", SIZE - 2 * MIB)
    saver.resume("kv_cache")
    cache.copy_(torch.full((SIZE,), 3, dtype=torch.uint8))
    for tag, size in [
        ("kv_cache", SIZE),
        ("weights", 2 * SIZE),
        ("cuda_graph", SIZE),
        ("unused", 0),
    ]:
        pause(tag, size)
    assert values(saver.get_cpu_backup(weights[8:], zero_copy=True)) == {1}
    assert saver.get_cpu_backup(cache) is None
    saver.resume("weights")
    saver.resume()
    graph.replay()
    assert [values(it) for it in (output, on_disk, cache)] == [{1}, {2}, {0}]


def as_slime():
    found = []
    other = threading.Thread(target=lambda: found.append(filled(SIZE, 4)))
    other.start()
    other.join()
    pause(None, SIZE)
    with saver.disable():
        assert values(filled(SIZE, 5)) == {5}
    saver.resume()
    assert values(found[0]) == {4}
    saver.memory_margin_bytes = torch.cuda.mem_get_info()[0] - 2 * SIZE
    try:
        filled(4 * SIZE, 6)
    except torch.OutOfMemoryError:
        return
    raise AssertionError("the margin was not kept")


with package.configure_subprocess():
    as_slime() if "TMS_INIT_ENABLE" in os.environ else as_sglang()
print("resumed")
