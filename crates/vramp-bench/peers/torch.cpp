// PyTorch's caching allocator. PYTORCH_ALLOC_CONF chooses its mode.
#include <c10/cuda/CUDACachingAllocator.h>

#include <mutex>

#include "peer.h"

namespace caching = c10::cuda::CUDACachingAllocator;

void peer::reset(std::size_t) {
  static std::once_flag started;
  std::call_once(started, [] { caching::init(1); });
  caching::emptyCache();
}

void* peer::alloc(std::size_t bytes, cudaStream_t stream) {
  return caching::raw_alloc_with_stream(bytes, stream);
}

void peer::free(void* ptr, std::size_t, cudaStream_t) { caching::raw_delete(ptr); }
