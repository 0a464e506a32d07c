// PyTorch's CUDA allocator, over the C library.
#pragma once

#include <c10/core/impl/GPUTrace.h>

#include "pools.h"
#include "report.h"
#include "settings.h"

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

  std::string name() override {
    return "vramp";
  }

  void init(int device_count) override {
    // It opens the memory of processes that do not run on vramp.
    previous_->init(device_count);
    device_count_ = device_count;
  }

  bool initialized() override {
    return device_count_ > 0;
  }

  c10::DataPtr allocate(size_t size) override {
    DeviceIndex device = c10::cuda::current_device();
    void* ptr = raw_alloc(size);
    return {ptr, ptr, delete_block, c10::Device(c10::kCUDA, device)};
  }

  c10::DeleterFnPtr raw_deleter() const override {
    return delete_block;
  }

  void* raw_alloc(size_t size) override {
    if (size == 0) {
      return nullptr;
    }
    CUDAStream stream = c10::cuda::getCurrentCUDAStream();
    return alloc(size, stream.device_index(), handle_of(stream));
  }

  void* raw_alloc_with_stream(size_t size, cudaStream_t stream) override {
    return size == 0 ? nullptr : alloc(size, c10::cuda::current_device(), stream);
  }

  void raw_delete(void* ptr) override {
    report_block(ptr, -1);
    check(vramp_delete(ptr));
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
    vramp_block block;
    check(vramp_find(ptr, &block, sizeof block));
    if (size != nullptr) {
      *size = block.capacity;
    }
    return block.ptr;
  }

  void emptyCache(MempoolId_t id) override {
    end_abandoned_captures();
    for (int device = 0; device < device_count_; device++) {
      check(unless_forked(id == MempoolId_t{0, 0} ? vramp_trim(device)
                                                  : vramp_collect_pools(device)));
    }
  }

  void enable(bool value) override {
    TORCH_CHECK_NOT_IMPLEMENTED(
        value, "vramp cannot stop caching in a running process: set VRAMP_CONF=strategy:direct");
  }

  bool isEnabled() const override {
    return true;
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
  }

  DeviceStats getDeviceStats(DeviceIndex device) override {
    return device_stats(checked(device));
  }

  void resetAccumulatedStats(DeviceIndex device) override {
    check(vramp_reset_totals(checked(device)));
  }

  void resetPeakStats(DeviceIndex device) override {
    check(vramp_reset_peaks(checked(device)));
  }

  std::vector<StreamSegmentSize> getExpandableSegmentSizes(DeviceIndex device) override {
    std::vector<StreamSegmentSize> sizes;
    for (const SegmentInfo& segment : segments_of(checked(device))) {
      sizes.emplace_back(static_cast<cudaStream_t>(segment.stream), !segment.is_large,
                         segment.total_size);
    }
    return sizes;
  }

  SnapshotInfo snapshot(MempoolId_t id, bool include_traces) override {
    SnapshotInfo snapshot{{}, {}, {}, Settings::describe()};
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

  void recordHistory(bool enabled, CreateContextFn recorder, size_t max_entries, RecordContext when,
                     bool clear, const std::vector<std::string>& skipped) override {
    History::get().configure(enabled, recorder, max_entries, when, clear, skipped);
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
    std::lock_guard lock(observers_mutex_);
    observers_.push_back(std::move(observer));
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
    C10_CUDA_CHECK(cudaMemcpy(dst, src, size, cudaMemcpyDeviceToDevice));
  }

  ShareableHandle shareIpcHandle(void* ptr) override {
    ShareableHandle shared;
    auto keep = [](void* shared, const uint8_t* handle, size_t len, size_t offset) noexcept {
      *static_cast<ShareableHandle*>(shared) = {static_cast<ptrdiff_t>(offset),
                                                std::string(handle, handle + len)};
    };
    check(vramp_share(ptr, keep, &shared));
    return shared;
  }

  std::shared_ptr<void> getIpcDevPtr(std::string handle) override {
    if (handle.rfind("VRMP", 0) != 0) {
      return previous_->getIpcDevPtr(std::move(handle));
    }
    void* ptr = nullptr;
    auto bytes = reinterpret_cast<const uint8_t*>(handle.data());
    check(vramp_open_shared(c10::cuda::current_device(), bytes, handle.size(), &ptr));
    return {ptr, [](void* ptr) { warn_unless_ok(vramp_close_shared(ptr)); }};
  }

 private:
  DeviceIndex checked(DeviceIndex device) const {
    TORCH_CHECK(0 <= device && device < device_count_, "Invalid device argument ",
                static_cast<int>(device));
    return device;
  }

  void* alloc(size_t size, DeviceIndex device, cudaStream_t stream) {
    end_abandoned_captures();
    thread_local DeviceIndex last_device = -1;
    if (device != last_device) {
      // Code that calls the driver itself counts on a first tensor to have made the context
      // current. But forcing that would silently replace another one.
      C10_CUDA_CHECK(c10::cuda::SetDevice(device, /*force=*/!thread_has_context()));
      settings_.apply(device);
      last_device = device;
    }
    void* ptr = vramp_malloc(size, device, stream);
    if (ptr == nullptr) {
      refuse(size, device, stream);
    }
    report_block(ptr, 1);
    return ptr;
  }

  void refuse(size_t size, DeviceIndex device, cudaStream_t stream) {
    if (vramp_last_status() != VRAMP_STATUS_OUT_OF_MEMORY) {
      check(vramp_last_status());
    }
    std::string reason = vramp_last_error();
    auto [free, total] = getMemoryInfo(device);
    vramp_usage usage = stats_of(device).all;
    History::get().note(TraceEntry::OOM, device, free, size, stream);
    c10::reportOutOfMemoryToProfiler(size, usage.allocated_bytes.current,
                                     usage.reserved_bytes.current, c10::Device(c10::kCUDA, device));
    std::unique_lock lock(observers_mutex_);
    auto observers = observers_;
    lock.unlock();
    for (const auto& observer : observers) {
      observer(device, size, static_cast<size_t>(settings_.fraction(device) * total), free);
    }
    // Libraries that retry with a smaller batch look for the first words.
    C10_THROW_ERROR(OutOfMemoryError,
                    c10::str("CUDA out of memory. Tried to allocate ",
                             c10::CachingAllocator::format_size(size), ". vramp: ", reason));
  }

  // A script may have plugged in another allocator since.
  static inline DeviceAllocator* only_;
  CUDAAllocator* previous_;
  std::atomic<int> device_count_{0};
  Settings settings_;
  std::mutex observers_mutex_;
  std::vector<OutOfMemoryObserver> observers_;
};

}  // namespace vramp
