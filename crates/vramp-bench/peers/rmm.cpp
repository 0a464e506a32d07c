// RMM's pool, or with ARENA defined its arena, at a fixed size.
#include <rmm/mr/arena_memory_resource.hpp>
#include <rmm/mr/cuda_memory_resource.hpp>
#include <rmm/mr/pool_memory_resource.hpp>

#include "peer.h"

namespace {
#ifdef ARENA
using Resource = rmm::mr::arena_memory_resource;
Resource* make(std::size_t bytes) { return new Resource(rmm::mr::cuda_memory_resource{}, bytes); }
#else
using Resource = rmm::mr::pool_memory_resource;
Resource* make(std::size_t bytes) { return new Resource(rmm::mr::cuda_memory_resource{}, bytes, bytes); }
#endif

constexpr std::size_t kAlignment = 256;
// Never destroyed at exit, when the driver may be gone.
Resource* resource = nullptr;
}  // namespace

void peer::reset(std::size_t pool_bytes) {
  delete resource;
  resource = nullptr;
  resource = make(pool_bytes);
}

void* peer::alloc(std::size_t bytes, cudaStream_t stream) {
  return resource->allocate(cuda::stream_ref{stream}, bytes, kAlignment);
}

void peer::free(void* ptr, std::size_t bytes, cudaStream_t stream) {
  resource->deallocate(cuda::stream_ref{stream}, ptr, bytes, kAlignment);
}
