// PyTorch's allocator of pinned memory, over the C library.
#pragma once

#include "captures.h"
#include "host_history.h"
#include "host_pools.h"

namespace vramp {

class HostAllocator final : public HostPoolAllocator {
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
    at::DataPtr data(ptr, ptr, delete_pinned, at::kCPU);
    if (kHasHostSnapshots && ptr != nullptr) {
      HostHistory::get().add(ptr, size, current_pool());
    }
    // The default stream cannot be captured, and asking about it could start a context too.
    cudaStream_t stream = Captures::any() ? c10::cuda::getCurrentCUDAStream().stream() : nullptr;
    if (ptr != nullptr && stream != nullptr && is_capturing(stream)) {
      return share_with_capture(std::move(data));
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
    copy_durations(ours.pinning, stats.host_alloc_time);
    copy_durations(ours.unpinning, stats.host_free_time);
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

  void record_history(bool enabled, CreateContextFn recorder, size_t max_entries,
                      RecordContext when, bool clear) override {
    HostHistory::get().configure(enabled, recorder, max_entries, when, clear);
  }

  bool is_history_enabled() const override {
    return HostHistory::get().is_enabled();
  }

  std::vector<HostSegmentInfo> get_segments() override {
    return HostHistory::get().segments();
  }

  std::vector<TraceEntry> get_traces() override {
    return HostHistory::get().entries();
  }

  // For memory that a script pins itself, with cudaHostRegister.
  void record_external_register(void* ptr, size_t size) override {
    if (is_history_enabled()) {
      HostHistory::get().add(ptr, size, {0, 0});
    }
  }

  void record_external_unregister(void* ptr) override {
    HostHistory::get().remove(ptr);
  }

 private:
  // A captured kernel may use the block by its pointer alone. So the graph keeps it until its last
  // launch has finished, and the graph's pool keeps it for the graphs that share that pool.
  at::DataPtr share_with_capture(at::DataPtr data) {
    void* ptr = data.get();
    record_event(ptr, ptr, c10::cuda::getCurrentCUDAStream());
    std::shared_ptr<void> block = data.move_context();
    keep_in(Captures::pools(), block);
    auto drop_share = [](void* share) { delete static_cast<std::shared_ptr<void>*>(share); };
    return {ptr, new std::shared_ptr<void>(std::move(block)), drop_share, at::kCPU};
  }

  static void copy_durations(const vramp_durations& ours, c10::CachingAllocator::DurationStat& to) {
    to.count = ours.count;
    to.total = ours.total;
    to.min = ours.min;
    to.max = ours.max;
  }

  static void delete_pinned(void* ptr) {
    if (kHasHostSnapshots) {
      HostHistory::get().remove(ptr);
    }
    warn_unless_ok(vramp_host_free(ptr));
  }

  static void reserve(DeviceIndex device) {
    size_t size = CUDAAllocatorConfig::pinned_reserve_segment_size_mb() << 20;
    void* ptr = vramp_host_malloc(size, device);
    check(ptr == nullptr && size > 0 ? vramp_last_status() : vramp_host_free(ptr));
  }

  at::HostAllocator* previous_;
  std::once_flag reserved_;
};

}  // namespace vramp
