// Every difference between the supported releases of PyTorch. No other file tests the version.
//
// The rest of the shim is written against the newest interface. For an older release, this file
// declares the types and virtual functions that it lacks, which PyTorch then never calls, and
// forwards the functions whose signatures have changed.
#pragma once

#include <ATen/core/CachingHostAllocator.h>
#include <c10/cuda/CUDACachingAllocator.h>
#include <torch/headeronly/version.h>

#include <optional>

#define VRAMP_TORCH_SINCE(minor) (TORCH_VERSION_MINOR >= (minor))

// A later release may compile and be wrong. _releases.py has the same range.
static_assert(TORCH_VERSION_MAJOR == 2 && VRAMP_TORCH_SINCE(10) && !VRAMP_TORCH_SINCE(17),
              "vramp supports PyTorch 2.10 to 2.16");

namespace vramp {

using namespace c10::cuda::CUDACachingAllocator;
using c10::DeviceIndex;
using c10::MempoolId_t;
using c10::CachingAllocator::AcceleratorAllocatorConfig;
using c10::CachingAllocator::StatArray;
using Context = std::shared_ptr<c10::GatheredContext>;

// Whether PyTorch calls endAllocateToPool for a capture that has failed.
inline constexpr bool kEndsFailedCaptures = VRAMP_TORCH_SINCE(13);
// Whether DeviceStats has `reserved_bytes_by_private_pools`.
inline constexpr bool kHasPoolStats = VRAMP_TORCH_SINCE(13);
// Whether a snapshot has pinned memory.
inline constexpr bool kHasHostSnapshots = VRAMP_TORCH_SINCE(14);
// Whether copy_data goes on the current stream, and not on the default one.
inline constexpr bool kCopiesOnCurrentStream = VRAMP_TORCH_SINCE(16);
// The version of the handles by which tensors are sent, and whether one to pages names their type.
inline constexpr char kShareVersion = VRAMP_TORCH_SINCE(13) ? 3 : 2;
inline constexpr bool kShareNamesHandleType = VRAMP_TORCH_SINCE(13);
// What PyTorch registers its own allocator with. c10::SetAllocator ignores a lower priority.
inline constexpr uint8_t kAllocatorPriority = VRAMP_TORCH_SINCE(12) ? 1 : 0;

// Types

#if VRAMP_TORCH_SINCE(11)
using c10::CachingDeviceAllocator::AnnotationEntry;
#endif

#if !VRAMP_TORCH_SINCE(12)
using OomRejectionObserver = std::function<void(int64_t, size_t, size_t, size_t)>;
#endif

#if VRAMP_TORCH_SINCE(14)
using c10::CachingDeviceAllocator::HostSegmentInfo;
inline constexpr auto kAnnotateAction = TraceEntry::ANNOTATE;
#else
struct HostSegmentInfo {
  size_t address = 0;
  size_t size = 0;
  bool allocated = false;
  bool active = false;
  MempoolId_t owner_private_pool_id;
  Context context_when_allocated;
};
inline constexpr auto kAnnotateAction = static_cast<TraceEntry::Action>(TraceEntry::OOM + 1);
#endif

#if VRAMP_TORCH_SINCE(16)
using c10::AllocationStreamInfo;
#else
struct AllocationStreamInfo {
  c10::Stream stream;
  c10::CaptureId_t capture_id;
  bool private_pool;
};
#endif

// Fields and settings. Where a release lacks one, setting it does nothing.

#if VRAMP_TORCH_SINCE(11)
inline void set_registration_counter(SegmentInfo& segment, int32_t counter) {
  segment.registration_counter = counter;
}
#else
inline void set_registration_counter(SegmentInfo&, int32_t) {}
#endif

#if VRAMP_TORCH_SINCE(12)
inline bool throws_on_cudamalloc_oom() {
  return CUDAAllocatorConfig::throw_on_cudamalloc_oom();
}

inline void set_oom_rejections(DeviceStats& stats, int64_t count) {
  stats.num_oom_rejections = count;
}
#else
inline bool throws_on_cudamalloc_oom() {
  return false;
}

inline void set_oom_rejections(DeviceStats&, int64_t) {}
#endif

#if VRAMP_TORCH_SINCE(13)
inline void set_pool_stats(DeviceStats& stats, MempoolId_t pool, const StatArray& reserved) {
  stats.reserved_bytes_by_private_pools[pool] = reserved;
}

inline void set_pinned_thresholds(AllocatorConfigInfo& config) {
  config.max_round_threshold = AcceleratorAllocatorConfig::pinned_max_round_threshold();
  config.max_cached_size = AcceleratorAllocatorConfig::pinned_max_cached_size();
}
#else
inline void set_pool_stats(DeviceStats&, MempoolId_t, const StatArray&) {}
inline void set_pinned_thresholds(AllocatorConfigInfo&) {}
#endif

#if VRAMP_TORCH_SINCE(16)
inline void set_requested_size(HostSegmentInfo& segment, size_t size) {
  segment.requested_size = size;
}

inline void set_reservation(SegmentInfo& segment, void* start, size_t size) {
  segment.expandable_segment_base = reinterpret_cast<size_t>(start);
  segment.expandable_reservation_size = size;
  segment.expandable_segment_size = c10::CachingAllocator::kSmallBuffer;
}
#else
inline void set_reservation(SegmentInfo&, void*, size_t) {}
inline void set_requested_size(HostSegmentInfo&, size_t) {}
#endif

// Interfaces

class DeviceInterface : public CUDAAllocator {
 protected:
  // PyTorch's signatures for these four differ between releases.
  virtual SnapshotInfo take_snapshot(MempoolId_t id, bool include_traces) = 0;
  virtual void retain_pool(DeviceIndex device, MempoolId_t id,
                           std::shared_ptr<CUDAAllocator> own_allocator) = 0;
  virtual void set_lending(DeviceIndex device, MempoolId_t id, bool lends) = 0;
  // `skipped_actions` has a bit for each TraceEntry::Action that is left out.
  virtual void record_history(bool enabled, CreateContextFn recorder, size_t max_entries,
                              RecordContext when, bool clear, unsigned skipped_actions) = 0;

 public:
#if VRAMP_TORCH_SINCE(11)
  SnapshotInfo snapshot(MempoolId_t id, bool include_traces) final {
    return take_snapshot(id, include_traces);
  }

  void createOrIncrefPool(DeviceIndex device, MempoolId_t id,
                          std::shared_ptr<CUDAAllocator> allocator) final {
    retain_pool(device, id, std::move(allocator));
  }

  void setUseOnOOM(DeviceIndex device, MempoolId_t id, bool use_on_oom) final {
    set_lending(device, id, use_on_oom);
  }

  void recordHistory(bool enabled, CreateContextFn recorder, size_t max_entries, RecordContext when,
                     bool clear, const std::vector<std::string>& skipped) final {
    unsigned skipped_actions = 0;
    for (const auto& action : skipped) {
      skipped_actions |= 1u << c10::CachingDeviceAllocator::parseTraceEntryAction(action);
    }
    record_history(enabled, recorder, max_entries, when, clear, skipped_actions);
  }
#else
  SnapshotInfo snapshot(MempoolId_t id) final {
    return take_snapshot(id, /*include_traces=*/true);
  }

  void createOrIncrefPool(DeviceIndex device, MempoolId_t id, CUDAAllocator* allocator) final {
    // In this release the script must keep it alive.
    retain_pool(device, id, {std::shared_ptr<void>(), allocator});
  }

  void setUseOnOOM(DeviceIndex device, MempoolId_t id) final {
    set_lending(device, id, /*lends=*/true);
  }

  void recordHistory(bool enabled, CreateContextFn recorder, size_t max_entries, RecordContext when,
                     bool clear) final {
    record_history(enabled, recorder, max_entries, when, clear, /*skipped_actions=*/0);
  }
#endif

#if !VRAMP_TORCH_SINCE(12)
  virtual void attachOomRejectionObserver(OomRejectionObserver observer) = 0;
  virtual Context getContextForPointer(const void* ptr) = 0;
#endif

#if !VRAMP_TORCH_SINCE(13)
  virtual c10::DataPtr allocateWithAddress(size_t size, void* address) = 0;
  virtual void markCaptureBegin(DeviceIndex device) = 0;
  virtual void markCaptureEnd(DeviceIndex device) = 0;
#endif

#if !VRAMP_TORCH_SINCE(14)
  virtual bool supportsUserMetadata() = 0;
  virtual void annotateMemory(const void* ptr, const std::string& metadata) = 0;
#endif

#if !VRAMP_TORCH_SINCE(16)
  virtual void restoreExpandableSegment(DeviceIndex device, cudaStream_t stream, MempoolId_t id,
                                        bool is_small, size_t address, size_t reserve_size,
                                        size_t segment_size, Expandable_Segments_Handle_Type type,
                                        const std::vector<std::pair<size_t, size_t>>& mapped) = 0;
  virtual bool isCaptureContext(DeviceIndex device) = 0;
  virtual std::optional<AllocationStreamInfo> allocation_stream_info(const void* ptr) const = 0;
#endif
};

class HostInterface : public at::HostAllocator {
 public:
#if !VRAMP_TORCH_SINCE(11)
  virtual void begin_allocate_to_pool(MempoolId_t id, std::function<bool(c10::Stream)> filter) = 0;
  virtual void end_allocate_to_pool(MempoolId_t id) = 0;
  virtual void release_pool(MempoolId_t id) = 0;
#endif

#if !VRAMP_TORCH_SINCE(14)
  virtual void record_history(bool enabled, CreateContextFn recorder, size_t max_entries,
                              RecordContext when, bool clear) = 0;
  virtual bool is_history_enabled() const = 0;
  virtual std::vector<HostSegmentInfo> get_segments() = 0;
  virtual std::vector<TraceEntry> get_traces() = 0;
  virtual void record_external_register(void* ptr, size_t size) = 0;
  virtual void record_external_unregister(void* ptr) = 0;
#endif

#if !VRAMP_TORCH_SINCE(16)
  virtual void create_pool(MempoolId_t id) = 0;
  virtual void begin_allocate_current_thread_to_pool(MempoolId_t id) = 0;
  virtual void end_allocate_current_thread_to_pool(MempoolId_t id) = 0;
  virtual int get_pool_use_count(MempoolId_t id) = 0;
  virtual bool retain_pool(MempoolId_t id) = 0;
  virtual bool is_host_mem_pool(MempoolId_t id) = 0;
#endif
};

}  // namespace vramp

#undef VRAMP_TORCH_SINCE
