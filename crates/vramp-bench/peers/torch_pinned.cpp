// PyTorch's cache of pinned host memory. PYTORCH_ALLOC_CONF chooses how it pins.
#include <ATen/core/CachingHostAllocator.h>

#include <cstddef>
#include <exception>

static at::HostAllocator* allocator;

// Returns all cached memory.
extern "C" bool pinned_reset() {
  try {
    allocator = at::getHostAllocator(at::kCUDA);
    allocator->empty_cache();
    return true;
  } catch (const std::exception&) {
    return false;
  }
}

// A block is freed by its context and deleter, which is what a tensor's storage holds.
extern "C" void* pinned_alloc(std::size_t bytes, void** context, c10::DeleterFnPtr* deleter) {
  try {
    at::DataPtr block = allocator->allocate(bytes);
    void* ptr = block.get();
    *deleter = block.get_deleter();
    *context = block.release_context();
    return ptr;
  } catch (const std::exception&) {
    return nullptr;
  }
}
