// PyTorch's CUDA allocator, over the C library.
#pragma once

#include <c10/core/impl/GPUTrace.h>

#include "callers.h"
#include "out_of_memory.h"
#include "pools.h"
#include "report.h"
#include "settings.h"
#include "sharing.h"
#include "workspaces.h"

namespace vramp {

// Tells the profiler and PyTorch's stream sanitizer. A free has a negative `sign`.
inline void report_block(void* ptr, int sign) {
  const auto* tracer = c10::impl::GPUTrace::get_trace();
  vramp_block block;
  if (C10_LIKELY(!tracer && !c10::memoryProfilingEnabled()) ||
      vramp_find(ptr, &block, sizeof block) != VRAMP_STATUS_OK) {
    return;
  }
  auto address = reinterpret_cast<uintptr_t>(ptr);
  if (tracer && sign > 0) {
    (*tracer)->trace_gpu_memory_allocation(c10::kCUDA, address);
  } else if (tracer) {
    (*tracer)->trace_gpu_memory_deallocation(c10::kCUDA, address);
  }
  vramp_usage usage = stats_of(block.device).all;
  c10::reportMemoryUsageToProfiler(ptr, sign * static_cast<int64_t>(block.capacity),
                                   usage.allocated_bytes.current - (sign < 0 ? block.capacity : 0),
                                   usage.reserved_bytes.current,
                                   c10::Device(c10::kCUDA, block.device));
}

inline void delete_block(void* ptr) {
  report_block(ptr, -1);
  warn_unless_ok(vramp_delete(ptr));
}

class DeviceAllocator final : public PoolAllocator {
 public:
  explicit DeviceAllocator(CUDAAllocator* previous) : previous_(previous) {
    only_ = this;
  }

  // Takes the place of PyTorch's allocator.
  void activate() noexcept {
    allocator.store(this);
    c10::SetAllocator(c10::kCUDA, this, kAllocatorPriority);
    vramp_set_reclaimer(reclaim);
  }

  // Some tensors, such as those sent to other processes, are freed only when PyTorch is asked.
  static void reclaim(int device) noexcept {
    try {
      only_->settings_.apply(device);
      for (const auto& name : c10::FreeCudaMemoryCallbacksRegistry()->Keys()) {
        c10::FreeCudaMemoryCallbacksRegistry()->Create(name)->Execute();
      }
    } catch (const std::exception& error) {
      TORCH_WARN("vramp: ", error.what());
    }
  }

  // Whenever PyTorch parses a `backend` key in its settings, it insists that the allocator in use has
  // that name. The parser is the only code in libc10_cuda that decides anything by the name, so calls from
  // there are given the name of the allocator that vramp replaced.
  [[gnu::noinline]] std::string name() override {
    static const Code parser("libc10_cuda.so");
    return parser.contains(__builtin_return_address(0)) ? previous_->name() : "vramp";
  }

  void init(int device_count) override {
    // It opens other processes' plain memory, and allocates while caching is off.
    previous_->init(device_count);
    Settings::announce_pages();
    device_count_ = device_count;
  }

  bool initialized() override {
    return device_count_ > 0;
  }

  [[gnu::noinline]] c10::DataPtr allocate(size_t size) override {
    bool is_in_region = vramp_region_current() != nullptr;
    if (!caches() && !is_in_region) {
      return previous_->allocate(size);
    }
    std::optional<OutsideRegions> outside;
    if (is_in_region && is_cublas_workspace(size, __builtin_return_address(0))) {
      outside.emplace();
    }
    WorkspaceSearch search(__builtin_return_address(0));
    return allocateWithAddress(size, nullptr);
  }

  c10::DataPtr allocateWithAddress(size_t size, void* address) override {
    CUDAStream stream = c10::cuda::getCurrentCUDAStream();
    void* ptr = size ? alloc(size, stream.device_index(), handle_of(stream), address) : nullptr;
    return {ptr, ptr, delete_block, stream.device()};
  }

  c10::DeleterFnPtr raw_deleter() const override {
    return caches() ? delete_block : previous_->raw_deleter();
  }

  void* raw_alloc(size_t size) override {
    if (size == 0 || !caches()) {
      return size == 0 ? nullptr : previous_->raw_alloc(size);
    }
    CUDAStream stream = c10::cuda::getCurrentCUDAStream();
    return alloc(size, stream.device_index(), handle_of(stream));
  }

  void* raw_alloc_with_stream(size_t size, cudaStream_t stream) override {
    if (size == 0 || !caches()) {
      return size == 0 ? nullptr : previous_->raw_alloc_with_stream(size, stream);
    }
    return alloc(size, c10::cuda::current_device(), stream);
  }

  void raw_delete(void* ptr) override {
    report_block(ptr, -1);
    vramp_status status = vramp_delete(ptr);
    status == VRAMP_STATUS_UNKNOWN_POINTER && !caches() ? previous_->raw_delete(ptr) : check(status);
  }

  void recordStream(const c10::DataPtr& data, CUDAStream stream) override {
    if (data.get() != nullptr) {
      // Memory of other processes and of from_blob is not ours to hold back.
      vramp_status status =
          vramp_record_stream(data.get(), stream.device_index(), handle_of(stream));
      check(status == VRAMP_STATUS_UNKNOWN_POINTER ? VRAMP_STATUS_OK : status);
    }
  }

  void* getBaseAllocation(void* ptr, size_t* size) override {
    vramp_range base;
    if (vramp_find_segment(ptr, &base) != VRAMP_STATUS_OK) {
      // Mapped pages have no base but the block itself.
      vramp_block block;
      check(vramp_find(ptr, &block, sizeof block));
      base = {block.ptr, block.capacity};
    }
    if (size != nullptr) {
      *size = base.size;
    }
    return base.ptr;
  }

  // With this, `_lazy_clone` puts off its copy. Which capture made a pool's block is not known, so
  // those are copied at once.
  std::optional<AllocationStreamInfo> allocation_stream_info(const void* ptr) const override {
    std::optional<vramp_block> block = block_at(ptr);
    if (!block) {
      return std::nullopt;
    }
    return AllocationStreamInfo{c10::cuda::getStreamFromExternal(block->stream, block->device),
                                /*capture_id=*/0, mempool_id(block->pool) != MempoolId_t{0, 0}};
  }

  void emptyCache(MempoolId_t id) override {
    Captures::end_abandoned();
    History::StackScope stack(RecordContext::ALL);
    for (int device = 0; device < device_count_; device++) {
      check(unless_forked(id == MempoolId_t{0, 0} ? vramp_trim(device)
                                                  : vramp_pool_collect(device, pool_id(id))));
    }
  }

  void enable(bool value) override {
    previous_->enable(value);
    is_enabled_ = value;
  }

  bool isEnabled() const override {
    return is_enabled_;
  }

  double getMemoryFraction(DeviceIndex device) override {
    return settings_.fraction(checked(device));
  }

  void setMemoryFraction(double fraction, DeviceIndex device) override {
    settings_.apply(checked(device));
    settings_.set_fraction(device, fraction);
  }

  void cacheInfo(DeviceIndex device, size_t* largest) override {
    size_t room = 0;
    check(vramp_get_room(device, &room));
    *largest = std::max(*largest, room);
    WorkspaceSearch::begin();
  }

  DeviceStats getDeviceStats(DeviceIndex device) override {
    return device_stats(device, out_of_memory_.rejections(checked(device)));
  }

  void resetAccumulatedStats(DeviceIndex device) override {
    check(vramp_reset_totals(checked(device)));
    out_of_memory_.rejections(device) = 0;
    PoolStats::get().reset(device, &c10::CachingAllocator::Stat::reset_accumulated);
    SplitStats::get().reset(device, &c10::CachingAllocator::Stat::reset_accumulated);
  }

  void resetPeakStats(DeviceIndex device) override {
    check(vramp_reset_peaks(checked(device)));
    PoolStats::get().reset(device, &c10::CachingAllocator::Stat::reset_peak);
    SplitStats::get().reset(device, &c10::CachingAllocator::Stat::reset_peak);
  }

  std::vector<StreamSegmentSize> getExpandableSegmentSizes(DeviceIndex device) override {
    std::vector<StreamSegmentSize> sizes;
    for (const SegmentInfo& segment : segments_of(checked(device))) {
      sizes.emplace_back(static_cast<cudaStream_t>(segment.stream), !segment.is_large,
                         segment.total_size);
    }
    return sizes;
  }

  SnapshotInfo take_snapshot(MempoolId_t id, bool include_traces) override {
    SnapshotInfo snapshot{};
    snapshot.config_metadata = Settings::describe();
    if (include_traces) {
      snapshot.device_traces.resize(device_count_);
      History::get().copy_into(snapshot);
    }
    for (int device = 0; device < device_count_; device++) {
      size_t active = 0;
      for (SegmentInfo& segment : segments_of(device)) {
        if (id == MempoolId_t{0, 0} || id == segment.owner_private_pool_id) {
          active += segment.active_size;
          snapshot.segments.push_back(std::move(segment));
        }
      }
      History::get().note(TraceEntry::SNAPSHOT, device, 0, active, nullptr);
    }
    return snapshot;
  }

  bool isHistoryEnabled() override {
    return History::get().is_enabled();
  }

  void record_history(bool enabled, CreateContextFn recorder, size_t max_entries,
                      RecordContext when, bool clear, unsigned skipped_actions) override {
    History::get().configure(enabled, recorder, max_entries, when, clear, skipped_actions);
  }

  Context getContextForPointer(const void* ptr) override {
    // The history also knows freed blocks that another stream still uses.
    Context context = History::get().context_of(ptr);
    return context && block_at(ptr) ? context : nullptr;
  }

  void annotateMemory(const void* ptr, const std::string& text) override {
    std::optional<vramp_block> block = block_at(ptr);
    TORCH_CHECK(block, "vramp: no live allocation starts at ", ptr);
    History::get().annotate(*block, text);
  }

  void recordAnnotation(const std::vector<std::pair<std::string, std::string>>& fields) override {
    if (isHistoryEnabled()) {
      History::get().annotate(c10::cuda::current_device(), fields);
    }
  }

  void pushCompileContext(std::string& context) override {
    History::compile_contexts.push_back(context);
  }

  void popCompileContext() override {
    if (!History::compile_contexts.empty()) {
      History::compile_contexts.pop_back();
    }
  }

  bool supportsUserMetadata() override {
    return true;
  }

  void setUserMetadata(const std::string& metadata) override {
    History::user_metadata = metadata;
  }

  std::string getUserMetadata() override {
    return History::user_metadata;
  }

  void attachAllocatorTraceTracker(AllocatorTraceTracker tracker) override {
    History::get().attach(std::move(tracker));
  }

  void attachOutOfMemoryObserver(OutOfMemoryObserver observer) override {
    out_of_memory_.attach_observer(std::move(observer));
  }

  void attachOomRejectionObserver(OomRejectionObserver observer) override {
    out_of_memory_.attach_rejection_observer(std::move(observer));
  }

  void enablePeerAccess(DeviceIndex accessor, DeviceIndex device) override {
    c10::cuda::CUDAGuard guard(accessor);
    cudaError_t error = cudaDeviceEnablePeerAccess(device, 0);
    if (error == cudaErrorPeerAccessAlreadyEnabled) {
      (void)cudaGetLastError();
    } else {
      C10_CUDA_CHECK(error);
    }
    check(vramp_allow_peer(device, accessor));
  }

  cudaError_t memcpyAsync(void* dst, int dst_device, const void* src, int src_device, size_t size,
                          cudaStream_t stream, bool has_peer_access) override {
    return has_peer_access || dst_device == src_device
               ? cudaMemcpyAsync(dst, src, size, cudaMemcpyDeviceToDevice, stream)
               : cudaMemcpyPeerAsync(dst, dst_device, src, src_device, size, stream);
  }

  void copy_data(void* dst, const void* src, size_t size) const override {
    C10_CUDA_CHECK(kCopiesOnCurrentStream
                       ? cudaMemcpyAsync(dst, src, size, cudaMemcpyDeviceToDevice,
                                         c10::cuda::getCurrentCUDAStream())
                       : cudaMemcpy(dst, src, size, cudaMemcpyDeviceToDevice));
  }

  ShareableHandle shareIpcHandle(void* ptr) override {
    return Sharing::share(ptr);
  }

  std::shared_ptr<void> getIpcDevPtr(std::string handle) override {
    std::shared_ptr<void> opened = Sharing::open(handle);
    return opened ? opened : previous_->getIpcDevPtr(std::move(handle));
  }

 private:
  DeviceIndex checked(DeviceIndex device) const {
    TORCH_CHECK(0 <= device && device < device_count_, "Invalid device argument ",
                static_cast<int>(device));
    return device;
  }

  // With caching off, each tensor is a cudaMalloc of its own, as Compute Sanitizer needs. PyTorch's
  // allocator makes those, and counts them nowhere.
  bool caches() const {
    static const bool is_forbidden = c10::utils::check_env("PYTORCH_NO_CUDA_MEMORY_CACHING") == true;
    return C10_LIKELY(is_enabled_.load(std::memory_order_relaxed) && !is_forbidden);
  }

  // The live block that starts at `ptr`.
  static std::optional<vramp_block> block_at(const void* ptr) {
    vramp_block block;
    bool is_found = vramp_find(ptr, &block, sizeof block) == VRAMP_STATUS_OK && block.ptr == ptr;
    return is_found ? std::optional(block) : std::nullopt;
  }

  void* alloc(size_t size, DeviceIndex device, cudaStream_t stream, void* at = nullptr) {
    Captures::end_abandoned();
    thread_local DeviceIndex last_device = -1;
    if (device != last_device) {
      // Code that calls the driver itself counts on a first tensor to have made the context
      // current. But forcing that would silently replace another one.
      C10_CUDA_CHECK(c10::cuda::SetDevice(device, /*force=*/!thread_has_context()));
      settings_.apply(device);
      last_device = device;
    }
    settings_.apply_memory_kind(device);
    PoolStats::note_request(size);
    History::StackScope stack(RecordContext::STATE);
    void* ptr = at == nullptr ? vramp_malloc_cached(size, device, stream)
                              : vramp_malloc_at(at, size, device, stream);
    if (ptr == nullptr) {
      refuse(size, device, stream);
    }
    report_block(ptr, 1);
    return ptr;
  }

  void refuse(size_t size, DeviceIndex device, cudaStream_t stream) {
    OwnAllocator::rethrow_failure();
    if (vramp_last_status() != VRAMP_STATUS_OUT_OF_MEMORY) {
      check(vramp_last_status());
    }
    std::string reason = vramp_last_error();
    auto [free, total] = getMemoryInfo(device);
    out_of_memory_.raise({device, size, stream}, reason, free, total, settings_.fraction(device));
  }

  // A script may have plugged in another allocator since.
  static inline DeviceAllocator* only_;
  CUDAAllocator* previous_;
  std::atomic<int> device_count_{0};
  std::atomic<bool> is_enabled_{true};
  Settings settings_;
  OutOfMemory out_of_memory_;
};

}  // namespace vramp
