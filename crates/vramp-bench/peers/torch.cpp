// PyTorch's caching allocator. PYTORCH_ALLOC_CONF chooses its mode.
#include <c10/cuda/CUDACachingAllocator.h>

#include <mutex>

#include "peer.h"

namespace caching = c10::cuda::CUDACachingAllocator;

// The private pool that serves every stream between an `enter` and its `leave`. Each `enter` needs
// a `release`. A released pool cannot be entered again, so a reset names a new one.
static c10::cuda::MempoolId_t graph_pool{0, 0};

void peer::reset(std::size_t) {
  static std::once_flag started;
  std::call_once(started, [] { caching::init(1); });
  caching::emptyCache();
  ++graph_pool.second;
}

void* peer::alloc(std::size_t bytes, cudaStream_t stream) {
  return caching::raw_alloc_with_stream(bytes, stream);
}

void peer::free(void* ptr, std::size_t, cudaStream_t) { caching::raw_delete(ptr); }

extern "C" void peer_trim() noexcept { caching::emptyCache(); }

extern "C" void peer_enter_graph_pool() noexcept {
  caching::beginAllocateToPool(0, graph_pool, [](cudaStream_t) { return true; });
}

extern "C" void peer_leave_graph_pool() noexcept { caching::endAllocateToPool(0, graph_pool); }

extern "C" void peer_release_graph_pool() noexcept { caching::releasePool(0, graph_pool); }
