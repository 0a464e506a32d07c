// Times an allocation of 4 to 32 KiB and its free, on PyTorch's current stream.

#include <c10/cuda/CUDACachingAllocator.h>
#include <vramp.h>

#include <algorithm>
#include <chrono>

template <typename Pair>
static double median_nanoseconds(Pair pair) {
  constexpr int kRounds = 9, kPairs = 100000;
  double rounds[kRounds];
  for (double& round : rounds) {
    auto start = std::chrono::steady_clock::now();
    for (int index = 0; index < kPairs; index++) {
      pair(4096 * (1 + index % 8));
    }
    round =
        std::chrono::duration<double, std::nano>(std::chrono::steady_clock::now() - start).count() /
        kPairs;
  }
  std::sort(rounds, rounds + kRounds);
  return rounds[kRounds / 2];
}

extern "C" __attribute__((visibility("default"))) double time_pair(bool is_c_library) {
  namespace torch = c10::cuda::CUDACachingAllocator;
  cudaStream_t stream = c10::cuda::getCurrentCUDAStream();
  if (!is_c_library) {
    return median_nanoseconds(
        [=](size_t size) { torch::raw_delete(torch::raw_alloc_with_stream(size, stream)); });
  }
  vramp_register_stream(0, stream);
  double time = median_nanoseconds(
      [=](size_t size) { vramp_free(vramp_malloc(size, 0, stream), size, 0, stream); });
  TORCH_CHECK(vramp_last_status() == VRAMP_STATUS_OK, vramp_last_error());
  return time;
}
