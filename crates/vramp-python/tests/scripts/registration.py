"""NCCL's registered buffers, and PyTorch's symmetric memory, on one rank."""

import ctypes

import torch
import torch.distributed as dist
import torch.distributed._symmetric_memory as symmetric
from rig import PlugIn

device = torch.device("cuda", 0)
dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1, device_id=device)
backend = dist.group.WORLD._get_backend(device)
nccl = ctypes.CDLL("libnccl.so.2")


# PyTorch offers NCCL's own allocator only where a group has multicast, which one GPU lacks.
def nccl_alloc(size):
    ptr = ctypes.c_void_p()
    assert nccl.ncclMemAlloc(ctypes.byref(ptr), ctypes.c_size_t(size)) == 0
    return ptr.value


def reduces(tensor):
    dist.all_reduce(tensor.fill_(3))
    return tensor.eq(3).all().item()


assert reduces(torch.empty(1 << 24, device=device))
torch.cuda.empty_cache()
plug_in = PlugIn(nccl_alloc, lambda ptr: nccl.ncclMemFree(ctypes.c_void_p(ptr)))
pool = torch.cuda.MemPool(plug_in.allocator)
with torch.cuda.use_mem_pool(pool):
    first = torch.empty(1 << 22, device=device)
backend.register_mem_pool(pool)
with torch.cuda.use_mem_pool(pool):
    second = torch.empty(1 << 24, device=device)
assert reduces(first) and reduces(second) and len(pool.snapshot()) == 2
backend.deregister_mem_pool(pool)
del first, second, pool
assert plug_in.segments == {}

shared = symmetric.empty(1 << 20, device=device)
assert symmetric.rendezvous(shared, dist.group.WORLD).buffer_ptrs == [shared.data_ptr()]
assert reduces(shared)
dist.destroy_process_group()
print("registered")
