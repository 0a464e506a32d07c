"""Makes a serving engine's calls on the allocator, in its order. Usage: engine.py vllm|sglang [sleep]

Each step starts, profiles, sizes the KV cache, captures, serves or takes new weights as vLLM 0.36 or
SGLang 1.0 does. The model only copies bytes, so that the simulator runs it too.
"""

import contextlib
import ctypes
import importlib
import pickle
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
from rig import MIB, SCRIPTS, PlugIn, driver, empty, filled, finish, start, values
from torch.multiprocessing.reductions import rebuild_cuda_tensor

ENGINE, SLEEPS = sys.argv[1], "sleep" in sys.argv
LAYERS, WEIGHT, TOKEN, BUDGET = 6, 24 * MIB, MIB // 4, 1024 * MIB
BATCHES = [64, 16, 4, 1]
ALL_REDUCE = """
import contextlib
from rig import has_classic_handle

class CustomAllreduce:
    disabled, buffers = False, []

    @contextlib.contextmanager
    def capture(self):
        yield
        assert self.buffers and all(map(has_classic_handle, self.buffers))
"""


def import_all_reduce():
    """A stand-in under the engine's own name. It needs a classic handle of each captured buffer."""
    package = {"vllm": "vllm", "sglang": "sglang.srt"}[ENGINE]
    name = f"{package}.distributed.device_communicators.custom_all_reduce"
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, *name.split(".")).with_suffix(".py")
        path.parent.mkdir(parents=True)
        path.write_text(ALL_REDUCE)
        sys.path.insert(0, folder)
        return importlib.import_module(name).CustomAllreduce()


class Mapper:
    """Reserves addresses for a pool, and maps and unmaps them behind its back."""

    def __init__(self, maps_at_once):
        self.pages = {}
        self.plug_in = PlugIn(self.reserve_and_map if maps_at_once else self.reserve, self.free)

    @staticmethod
    def call(name, *arguments):
        wide = [ctypes.c_uint64(it) if isinstance(it, int) else it for it in arguments]
        assert getattr(driver(), name)(*wide) == 0, name

    def reserve(self, size):
        address = ctypes.c_uint64()
        self.call("cuMemAddressReserve", ctypes.byref(address), size, 0, 0, 0)
        return address.value

    def reserve_and_map(self, size):
        return self.map(self.reserve(size), size)

    def map(self, address, size):
        # Pinned memory on device 0, and access for that device to read and write.
        properties, access = (ctypes.c_int * 8)(1, 0, 1, 0), (ctypes.c_int * 3)(1, 0, 3)
        page = ctypes.c_uint64()
        self.call("cuMemCreate", ctypes.byref(page), size, properties, 0)
        self.call("cuMemMap", address, size, 0, page, 0)
        self.call("cuMemSetAccess", address, size, access, 1)
        self.pages[address] = page, size
        return address

    def free(self, address):
        if address in self.pages:
            page, size = self.pages.pop(address)
            torch.cuda.synchronize()
            self.call("cuMemUnmap", address, size)
            self.call("cuMemRelease", page)


@contextlib.contextmanager
def in_pool_of(mapper):
    """vLLM's sleep mode: it turns expandable segments off if it finds them on, and trims by hand."""
    settings = torch.cuda.memory._snapshot()["allocator_settings"]["PYTORCH_CUDA_ALLOC_CONF"]
    assert "expandable_segments:True" in settings
    torch._C._accelerator_setAllocatorSettings(settings.replace(":True", ":False"))
    pools.append(torch.cuda.MemPool(mapper.plug_in.allocator))
    with torch.cuda.use_mem_pool(pools[-1]):
        yield
    for segment in pools[-1].snapshot():
        assert mapper.plug_in.segments[segment["address"]] == segment["total_size"]
        if segment["allocated_size"] == 0:
            mapper.free(segment["address"])
    torch._C._accelerator_setAllocatorSettings(settings)


def forward(tokens):
    size = tokens * TOKEN
    for weight in weights:
        hidden = weight[:size].clone().clone()
        if torch.cuda.is_current_stream_capturing():
            all_reduce.buffers.append(hidden)
            if SLEEPS:
                through_symmetric_memory(hidden)
    kv_cache[0][:size].copy_(hidden)
    return kv_cache[0][:size].clone()


def through_symmetric_memory(hidden):
    """Ends the graph's pool in mid-capture, allocates from NCCL's, and begins it again."""
    torch._C._cuda_endAllocateToPool(0, graph_pool)
    with torch.cuda.use_mem_pool(symmetric_pool):
        buffer = hidden.clone()
    assert buffer.data_ptr() in [it["address"] for it in symmetric_pool.snapshot()]
    torch._C._cuda_beginAllocateCurrentThreadToPool(0, graph_pool)
    torch._C._cuda_releasePool(0, graph_pool)
    hidden.copy_(buffer)


def serve(expected):
    for tokens, (graph, output) in graphs.items():
        graph.replay()
        assert values(output) == values(forward(tokens + 1)) == {expected}


def sleep_and_wake():
    saved, awake = [it.cpu() for it in weights], torch.cuda.mem_get_info()[0]
    mapped = {address: size for address, (_, size) in mapper.pages.items()}
    for address in mapped:
        mapper.free(address)
    torch.cuda.empty_cache()
    assert torch.cuda.mem_get_info()[0] >= awake + sum(mapped.values())
    assert values(filled(BUDGET // 8, 1)) == {1}
    torch.cuda.empty_cache()
    for address, size in mapped.items():
        mapper.map(address, size)
    for weight, backup in zip(weights, saved):
        weight.copy_(backup)


def borrow_graph_pool():
    """SGLang lends the idle runs of its graphs' pool to a pool whose allocator hands them out."""
    blocks = [it for segment in torch.cuda.memory_snapshot(graph_pool) for it in segment["blocks"]]
    run = max((it for it in blocks if it["state"] == "inactive"), key=lambda it: it["size"])
    plug_in = PlugIn(lambda size: run["address"] if size <= run["size"] else 0, lambda _: None)
    pool = torch.cuda.MemPool(plug_in.allocator)
    with torch.cuda.use_mem_pool(pool):
        borrowed = filled(12 * MIB, 9)
    torch.cuda.empty_cache()
    assert borrowed.data_ptr() == run["address"] and values(borrowed) == {9}
    del borrowed, pool


def take_weights(value):
    trainer = start(
        "-m", "vramp", SCRIPTS / "trainer.py", LAYERS, WEIGHT, value, stdin=subprocess.PIPE
    )
    for weight in weights:
        arguments = pickle.loads(bytes.fromhex(trainer.stdout.readline()))
        weight.copy_(rebuild_cuda_tensor(*arguments))
    finish(trainer)


# Start.
all_reduce, pools = import_all_reduce(), []
mapper, nccl = Mapper(maps_at_once=ENGINE == "vllm"), PlugIn()
torch.cuda.init()
symmetric_pool = torch.cuda.MemPool(nccl.allocator)
torch.accelerator.empty_cache()
with in_pool_of(mapper) if SLEEPS else contextlib.nullcontext():
    weights = [filled(WEIGHT, 1) for _ in range(LAYERS)]
    # As a loader that quantises.
    empty(4 * WEIGHT)

# Profile.
torch.accelerator.empty_cache()
torch.accelerator.reset_peak_memory_stats(0)
kv_cache = [empty(WEIGHT)]
forward(BATCHES[0])
peak = torch.accelerator.memory_stats(0)["allocated_bytes.all.peak"]
assert LAYERS * WEIGHT < peak <= (LAYERS + 4) * WEIGHT
kv_cache.clear()
torch.accelerator.empty_cache()

# Size the KV cache, which must then take no more than that.
layer_size, free = (BUDGET - peak) // LAYERS // (2 * MIB) * (2 * MIB), torch.cuda.mem_get_info()[0]
if ENGINE == "sglang":
    pools.append(torch.cuda.MemPool(mapper.plug_in.allocator, no_split=True))
    with torch.cuda.use_mem_pool(pools[-1]):
        kv_cache = [empty(layer_size) for _ in range(LAYERS)]
    assert [it.data_ptr() for it in kv_cache] == list(mapper.plug_in.segments)
    for layer in kv_cache:
        mapper.map(layer.data_ptr(), layer_size)
else:
    with in_pool_of(mapper) if SLEEPS else contextlib.nullcontext():
        kv_cache = [empty(layer_size) for _ in range(LAYERS)]
assert free - torch.cuda.mem_get_info()[0] <= LAYERS * layer_size + 8 * MIB

# Capture, the largest batch first and all into one pool.
graph_pool, graphs, stream = torch.cuda.graph_pool_handle(), {}, torch.cuda.Stream()
with all_reduce.capture():
    for tokens in BATCHES:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, pool=graph_pool, stream=stream):
            graphs[tokens] = graph, forward(tokens)
all_reduce.buffers.clear()

serve(1)
if SLEEPS:
    sleep_and_wake()
if ENGINE == "sglang":
    borrow_graph_pool()
serve(1)
take_weights(2)
serve(2)
print("served under", torch.cuda.get_allocator_backend())
# A pool calls its allocator as it goes, which must still be there.
graph = symmetric_pool = None
for held in (graphs, weights, kv_cache, pools):
    held.clear()
