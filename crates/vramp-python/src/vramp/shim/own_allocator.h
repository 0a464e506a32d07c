// The allocator that a MemPool brings along, as that pool's source of segments.
#pragma once

#include <c10/cuda/CUDAGuard.h>

#include <exception>
#include <utility>

#include "common.h"

namespace vramp {

class OwnAllocator {
 public:
  static vramp_status attach(DeviceIndex device, MempoolId_t pool,
                             std::shared_ptr<CUDAAllocator> allocator) {
    auto destroy = [](void* self) noexcept { delete static_cast<OwnAllocator*>(self); };
    return vramp_pool_set_source(device, pool_id(pool), alloc, free,
                                 new OwnAllocator(device, std::move(allocator)), destroy);
  }

  // To the library any failure is a lack of memory. This throws what it really was, if anything else.
  static void rethrow_failure() {
    if (std::exception_ptr failure = std::exchange(failure_, nullptr)) {
      std::rethrow_exception(failure);
    }
  }

 private:
  OwnAllocator(DeviceIndex device, std::shared_ptr<CUDAAllocator> allocator)
      : device_(device), allocator_(std::move(allocator)) {}

  static void* alloc(void* data, size_t size) noexcept {
    auto* self = static_cast<OwnAllocator*>(data);
    void* ptr = nullptr;
    failure_ = nullptr;
    try {
      c10::cuda::CUDAGuard guard(self->device_);
      ptr = self->allocator_->raw_alloc(size);
    } catch (const c10::OutOfMemoryError&) {
      // The library makes room, and asks again.
    } catch (...) {
      failure_ = std::current_exception();
    }
    if (ptr == nullptr) {
      // The error of a cudaMalloc in there would otherwise fail PyTorch's next check.
      (void)cudaGetLastError();
    }
    return ptr;
  }

  static void free(void* data, void* ptr, size_t) noexcept {
    auto* self = static_cast<OwnAllocator*>(data);
    try {
      c10::cuda::CUDAGuard guard(self->device_);
      self->allocator_->raw_delete(ptr);
    } catch (const std::exception& error) {
      TORCH_WARN("vramp: a pool's own allocator did not take its memory back: ", error.what());
    }
  }

  static inline thread_local std::exception_ptr failure_;
  DeviceIndex device_;
  std::shared_ptr<CUDAAllocator> allocator_;
};

}  // namespace vramp
