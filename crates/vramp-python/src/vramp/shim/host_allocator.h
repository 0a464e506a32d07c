// PyTorch's allocator of pinned memory, over the C library.
#pragma once

#include <ATen/core/CachingHostAllocator.h>

#include "pools.h"

namespace vramp {

class HostAllocator final : public at::HostAllocator {
 public:
  explicit HostAllocator(at::HostAllocator* previous) : previous_(previous) {}

  at::DataPtr allocate(size_t size) override {
    // A rank that has not chosen its device on this thread must not start a context on the first.
    DeviceIndex device =
        c10::cuda::getDeviceIndexWithPrimaryContext().value_or(c10::cuda::current_device());
    std::call_once(reserved_, reserve, device);
    void* ptr = vramp_host_malloc(size, device);
    if (ptr == nullptr && size > 0) {
      check(vramp_last_status());
    }
    at::DataPtr data(ptr, ptr, [](void* ptr) { warn_unless_ok(vramp_host_free(ptr)); }, at::kCPU);
    // A captured kernel may use it by its pointer alone.
    if (PoolAllocator::captures > 0 && is_capturing(c10::cuda::getCurrentCUDAStream())) {
      record_event(ptr, ptr, c10::cuda::getCurrentCUDAStream());
    }
    return data;
  }

  bool record_event(void* ptr, void* context, c10::Stream stream) override {
    vramp_status status =
        vramp_host_record_stream(ptr, stream.device_index(), handle_of(CUDAStream(stream)));
    if (status == VRAMP_STATUS_UNKNOWN_POINTER) {
      return previous_->record_event(ptr, context, stream);
    }
    check(status);
    return true;
  }

  void empty_cache() override {
    // A capture leaves idle memory for the next trim, as it does on the device.
    vramp_status status = vramp_host_trim();
    check(status == VRAMP_STATUS_CAPTURE ? VRAMP_STATUS_OK : status);
  }

  at::HostStats get_stats() override {
    vramp_host_stats ours;
    check(vramp_host_get_stats(&ours, sizeof ours));
    at::HostStats stats;
    stats.active_requests = stat_of(ours.blocks);
    stats.active_bytes = stat_of(ours.requested_bytes);
    stats.allocations = stat_of(ours.registrations);
    stats.allocated_bytes = stat_of(ours.pinned_bytes);
    stats.num_host_alloc = ours.registrations.added;
    stats.num_host_free = ours.registrations.removed;
    return stats;
  }

  void reset_accumulated_stats() override {
    check(vramp_host_reset_totals());
  }

  void reset_peak_stats() override {
    check(vramp_host_reset_peaks());
  }

  void copy_data(void* dst, const void* src, size_t size) const override {
    default_copy_data(dst, src, size);
  }

  // A graph itself keeps the blocks that it uses, so no pool is needed.
  void begin_allocate_to_pool(MempoolId_t, std::function<bool(c10::Stream)>) override {}
  void end_allocate_to_pool(MempoolId_t) override {}
  void release_pool(MempoolId_t) override {}

 private:
  static void reserve(DeviceIndex device) {
    size_t size = CUDAAllocatorConfig::pinned_reserve_segment_size_mb() << 20;
    void* ptr = vramp_host_malloc(size, device);
    check(ptr == nullptr && size > 0 ? vramp_last_status() : vramp_host_free(ptr));
  }

  at::HostAllocator* previous_;
  std::once_flag reserved_;
};

}  // namespace vramp
