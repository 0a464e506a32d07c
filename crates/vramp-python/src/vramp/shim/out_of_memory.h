// Reporting a request that the library has refused for lack of memory.
#pragma once

#include <array>
#include <cstdlib>

#include "history.h"

namespace vramp {

// Under `throw_on_cudamalloc_oom`, PyTorch calls a request beyond the memory fraction a rejection.
// That has observers and a count of its own, and is not reported as running out of memory.
class OutOfMemory {
 public:
  struct Request {
    DeviceIndex device;
    size_t size;
    cudaStream_t stream;
  };

  void attach_observer(OutOfMemoryObserver observer) {
    std::lock_guard lock(mutex_);
    observers_.push_back(std::move(observer));
  }

  void attach_rejection_observer(OomRejectionObserver observer) {
    std::lock_guard lock(mutex_);
    rejection_observers_.push_back(std::move(observer));
  }

  // The library's count of refusals includes these.
  std::atomic<int64_t>& rejections(DeviceIndex device) {
    return rejections_.at(device);
  }

  // `free` and `total` are the device's memory, and `fraction` is how much of it may be used.
  [[noreturn]] void raise(Request request, const std::string& reason, size_t free, size_t total,
                          double fraction) {
    auto [device, size, stream] = request;
    vramp_usage usage = stats_of(device).all;
    size_t reserved = usage.reserved_bytes.current, limit = static_cast<size_t>(fraction * total);
    if (throws_on_cudamalloc_oom() && size > limit - std::min(reserved, limit)) {
      rejections(device)++;
      for (const auto& observer : copy_of(rejection_observers_)) {
        try {
          observer(device, size, reserved, total);
        } catch (const std::exception& error) {
          TORCH_WARN("vramp: an observer of rejected allocations has failed: ", error.what());
        }
      }
    } else {
      History::get().note(TraceEntry::OOM, device, free, size, stream);
      c10::reportOutOfMemoryToProfiler(size, usage.allocated_bytes.current, reserved,
                                       c10::Device(c10::kCUDA, device));
      for (const auto& observer : copy_of(observers_)) {
        observer(device, size, limit, free);
      }
    }
    const char* hint = std::getenv("VRAMP_REPORT")
                           ? ""
                           : " To see which lines hold the memory, run python -m vramp --report oom.html SCRIPT";
    // Libraries that retry with a smaller batch look for the first words.
    C10_THROW_ERROR(OutOfMemoryError,
                    c10::str("CUDA out of memory. Tried to allocate ",
                             c10::CachingAllocator::format_size(size), ". vramp: ", reason, hint));
  }

 private:
  // Observers run with no lock held, since they may take a snapshot or allocate.
  template <typename Observers>
  Observers copy_of(const Observers& observers) {
    std::lock_guard lock(mutex_);
    return observers;
  }

  std::mutex mutex_;
  std::vector<OutOfMemoryObserver> observers_;
  std::vector<OomRejectionObserver> rejection_observers_;
  std::array<std::atomic<int64_t>, C10_COMPILE_TIME_MAX_GPUS> rejections_{};
};

}  // namespace vramp
