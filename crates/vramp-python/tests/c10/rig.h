// What the checks share. Data moves only by fills and copies, so no kernel has to be compiled.
#pragma once

#include <chrono>
#include <future>
#include <thread>
#include <vector>

#include "device_allocator.h"

#define EXPECT(condition) TORCH_CHECK(condition, "line ", __LINE__, ": expected " #condition)

using c10::DataPtr;
using c10::MempoolId_t;
using c10::cuda::CUDAStream;
using c10::cuda::CUDAStreamGuard;
using c10::cuda::getCurrentCUDAStream;
using c10::cuda::getStreamFromPool;

constexpr size_t kMiB = 1 << 20;
constexpr size_t kSize = 8 * kMiB;

inline vramp::DeviceAllocator* shim;
inline vramp::CUDAAllocator* replaced;

// A function of the simulated runtime, or null on a real GPU.
template <typename Function>
Function* simulated(const char* name) {
  return reinterpret_cast<Function*>(dlsym(RTLD_DEFAULT, name));
}

inline uint64_t hazards() {
  auto* count = simulated<uint64_t()>("simulated_hazards");
  return count != nullptr ? count() : 0;
}

inline void fill(const DataPtr& block, size_t size, uint8_t value) {
  C10_CUDA_CHECK(cudaMemsetAsync(block.get(), value, size, getCurrentCUDAStream()));
}

inline DataPtr filled(size_t size, uint8_t value) {
  DataPtr block = shim->allocate(size);
  fill(block, size, value);
  return block;
}

inline void copy(const DataPtr& to, const DataPtr& from) {
  C10_CUDA_CHECK(cudaMemcpyAsync(to.get(), from.get(), kSize, cudaMemcpyDeviceToDevice,
                                 getCurrentCUDAStream()));
}

inline DataPtr copy_of(const DataPtr& source) {
  DataPtr block = shim->allocate(kSize);
  copy(block, source);
  return block;
}

// Whether every byte is `value` once the current stream has finished.
inline bool holds(const DataPtr& block, size_t size, uint8_t value) {
  std::vector<uint8_t> bytes(size);
  CUDAStream stream = getCurrentCUDAStream();
  C10_CUDA_CHECK(cudaMemcpyAsync(bytes.data(), block.get(), size, cudaMemcpyDeviceToHost, stream));
  stream.synchronize();
  return bytes == std::vector<uint8_t>(size, value);
}

// Holds back the current stream's later work for 300 ms.
inline void stall() {
  cudaStream_t stream = getCurrentCUDAStream();
  if (auto* hold = simulated<int(cudaStream_t, unsigned)>("simulated_stall")) {
    EXPECT(hold(stream, 300) == 0);
  } else {
    auto sleep = [](void*) { std::this_thread::sleep_for(std::chrono::milliseconds(300)); };
    C10_CUDA_CHECK(cudaLaunchHostFunc(stream, sleep, nullptr));
  }
}

inline void synchronize() {
  C10_CUDA_CHECK(cudaDeviceSynchronize());
}

inline void empty_cache() {
  shim->emptyCache({0, 0});
}

inline size_t allocated() {
  return shim->getDeviceStats(0).allocated_bytes[0].current;
}

inline size_t reserved() {
  return shim->getDeviceStats(0).reserved_bytes[0].current;
}

inline MempoolId_t new_pool_id() {
  static c10::CaptureId_t last = 0;
  return {0, ++last};
}

// Whether the live blocks of the pool are exactly these.
template <typename... Blocks>
bool is_all_of(MempoolId_t pool, const Blocks&... blocks) {
  return shim->checkPoolLiveAllocations(0, pool, {blocks.get()...});
}

// Has another thread allocate and trim. A trim must leave everything during a capture.
inline void disturb() {
  auto allocate_and_trim = [] {
    CUDAStreamGuard guard(getStreamFromPool(/*isHighPriority=*/true));
    EXPECT(!shim->isCaptureContext(0));
    shim->allocate(100 * kMiB);
    size_t before = reserved();
    empty_cache();
    EXPECT(reserved() == before);
  };
  std::async(std::launch::async, allocate_and_trim).get();
}
