// The C interface through which the benchmark drives a C++ allocator.
// Each peer defines the three functions in `peer`, which report failure by throwing.
#pragma once

#include <cuda_runtime_api.h>

#include <cstddef>
#include <exception>

namespace peer {
// Returns all cached memory. A pool of fixed size starts afresh with `pool_bytes`.
void reset(std::size_t pool_bytes);
void* alloc(std::size_t bytes, cudaStream_t stream);
void free(void* ptr, std::size_t bytes, cudaStream_t stream);
}  // namespace peer

extern "C" bool peer_reset(std::size_t pool_bytes) {
  try {
    peer::reset(pool_bytes);
    return true;
  } catch (const std::exception&) {
    return false;
  }
}

extern "C" void* peer_alloc(std::size_t bytes, cudaStream_t stream) {
  try {
    return peer::alloc(bytes, stream);
  } catch (const std::exception&) {
    return nullptr;
  }
}

extern "C" void peer_free(void* ptr, std::size_t bytes, cudaStream_t stream) noexcept {
  peer::free(ptr, bytes, stream);
}
