"""Makes the calls of vLLM's worker at both sleep levels. With an argument, they go through vLLM itself."""

import importlib
import sys
from types import SimpleNamespace

import torch
from rig import MIB, filled, values
from vramp.vllm import Allocator

SIZE = 20 * MIB

if sys.argv[1:]:
    # Where there is no driver, vLLM finds neither its platform nor its own allocator's library.
    sys.modules["vllm.cumem_allocator"] = None
    from vllm import device_allocator
    from vllm.device_allocator.sleep_mode_backend import SleepModeBackendFactory
    from vllm.plugins import load_general_plugins

    load_general_plugins()
    importlib.import_module("vllm.device_allocator.cumem").cumem_available = True
    device_allocator.current_platform = SimpleNamespace(is_cuda_alike=lambda: True)
    allocator = device_allocator.get_mem_allocator_instance()
    backend = SleepModeBackendFactory.create_backend(
        SimpleNamespace(sleep_mode_backend=sys.argv[1])
    )
    suspend, resume, discard = backend.suspend, backend.resume, backend.discard
else:
    allocator = Allocator(deferrable_tags=("weights", "kv_cache"))
    resume, discard = allocator.wake_up, allocator.discard

    def suspend(discardable):
        allocator.sleep(("weights", "runtime", "cudagraph"), discardable)


assert isinstance(allocator, Allocator)
with allocator.use_memory_pool(tag="weights"):
    parameter, buffer = filled(SIZE, 1), filled(512, 2)
    filled(3 * SIZE, 0)
with allocator.use_memory_pool(tag="runtime"):
    state = filled(512, 3)
with allocator.use_memory_pool(tag="kv_cache"):
    cache = filled(SIZE, 4)
graph = torch.cuda.CUDAGraph()
with allocator.cudagraph_pool() as pool, torch.cuda.graph(graph, pool=pool):
    output = parameter.clone()
assert allocator.get_current_usage() >= 3 * SIZE

for discardable, expected in [(set(), 1), ({parameter.untyped_storage().data_ptr()}, 0)]:
    suspend(discardable)
    assert torch.cuda.memory_reserved() <= 2 * MIB
    resume(["weights"])
    graph.replay()
    assert [values(it) for it in (output, buffer, state)] == [{expected}, {2}, {3}]
    reserved = torch.cuda.memory_reserved()
    resume(["kv_cache"])
    assert values(cache) == {0} and torch.cuda.memory_reserved() == reserved + SIZE
discard(("kv_cache",))
assert torch.cuda.memory_reserved() == reserved
resume(None)
del graph, output
allocator.release_pools()
print("woke")
