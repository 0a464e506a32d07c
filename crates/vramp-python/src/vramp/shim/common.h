// What the parts of the shim share: errors, pool ids and PyTorch's streams.
#pragma once

#include <c10/cuda/CUDAGuard.h>
#include <dlfcn.h>
#include <pthread.h>
#include <vramp.h>

#include <mutex>

#include "versions.h"

namespace vramp {

using c10::cuda::CUDAStream;

inline void check(vramp_status status) {
  TORCH_CHECK_WITH(OutOfMemoryError, status != VRAMP_STATUS_OUT_OF_MEMORY,
                   "vramp: ", vramp_last_error());
  TORCH_CHECK_NOT_IMPLEMENTED(status != VRAMP_STATUS_UNSUPPORTED, "vramp: ", vramp_last_error());
  TORCH_CHECK(status == VRAMP_STATUS_OK, "vramp: ", vramp_last_error());
}

// For destructors, where an exception would end the process.
inline void warn_unless_ok(vramp_status status) {
  if (status != VRAMP_STATUS_OK) {
    TORCH_WARN("vramp: ", vramp_last_error());
  }
}

// A forked child has nothing of the library's to give back.
inline vramp_status unless_forked(vramp_status status) {
  return status == VRAMP_STATUS_FORKED ? VRAMP_STATUS_OK : status;
}

// A mutex that is held across fork(), so that a forked worker, which may free tensors, never finds
// it locked by a thread that it lacks. Each `Owner` may have one, which is never destroyed. It must
// not be taken while another of these is held.
template <typename Owner>
class ForkSafeMutex : public std::mutex {
 public:
  ForkSafeMutex() {
    only_ = this;
    pthread_atfork([] { only_->lock(); }, [] { only_->unlock(); }, [] { only_->unlock(); });
  }

 private:
  static inline std::mutex* only_;
};

inline vramp_pool_id pool_id(MempoolId_t id) {
  return {id.first, id.second};
}

inline MempoolId_t mempool_id(vramp_pool_id id) {
  return {id.first, id.second};
}

inline c10::CachingAllocator::Stat stat_of(const vramp_counter& counter) {
  c10::CachingAllocator::Stat stat;
  stat.current = counter.current;
  stat.peak = counter.peak;
  stat.allocated = counter.added;
  stat.freed = counter.removed;
  return stat;
}

inline vramp_stats stats_of(DeviceIndex device) {
  vramp_stats stats;
  check(vramp_get_stats(device, &stats, sizeof stats));
  return stats;
}

// PyTorch's own streams have odd ids and are never destroyed. The id of an ExternalStream is its
// address.
inline bool is_pytorchs(CUDAStream stream) {
  return stream.id() & 1;
}

// The handle of a stream, which is registered if it is one of PyTorch's own.
inline cudaStream_t handle_of(CUDAStream stream) {
  thread_local cudaStream_t last = nullptr;
  cudaStream_t handle = stream.stream();
  if (handle != last && is_pytorchs(stream) && handle != cudaStreamLegacy) {
    check(vramp_register_stream(stream.device_index(), handle));
    last = handle;
  }
  return handle;
}

// The driver is looked up, since the shim must also build where there is none to link.
inline bool thread_has_context() {
  using GetContext = int (*)(void**);
  static void* driver = dlopen("libcuda.so.1", RTLD_LAZY);
  static auto get = driver ? GetContext(dlsym(driver, "cuCtxGetCurrent")) : nullptr;
  void* context = nullptr;
  return get != nullptr && get(&context) == 0 && context != nullptr;
}

inline bool is_capturing(cudaStream_t stream) {
  cudaStreamCaptureStatus status = cudaStreamCaptureStatusNone;
  // An error must not fail every later allocation.
  if (cudaStreamIsCapturing(stream, &status) != cudaSuccess) {
    return cudaGetLastError() == cudaErrorStreamCaptureImplicit;
  }
  return status != cudaStreamCaptureStatusNone;
}

}  // namespace vramp
