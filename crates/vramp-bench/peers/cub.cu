// CUB's caching allocator, with bins that double from 512 bytes to 64 GiB and no cache limit.
#include <cub/util_allocator.cuh>
#include <new>

#include "peer.h"

namespace {
// Never destroyed at exit, when the driver may be gone.
auto* const cache = new cub::CachingDeviceAllocator(2, 9, 36);
}  // namespace

void peer::reset(std::size_t) {
  if (cache->FreeAllCached() != cudaSuccess) throw std::bad_alloc();
}

void* peer::alloc(std::size_t bytes, cudaStream_t stream) {
  void* ptr = nullptr;
  if (cache->DeviceAllocate(0, &ptr, bytes, stream) != cudaSuccess) throw std::bad_alloc();
  return ptr;
}

void peer::free(void* ptr, std::size_t, cudaStream_t) { cache->DeviceFree(0, ptr); }
