// Sorts and sums vectors whose length changes. Each step allocates its temporaries by cudaMalloc.

#include <thrust/device_vector.h>
#include <thrust/sequence.h>
#include <thrust/sort.h>

#include <chrono>
#include <cstdio>

static long sum_of_smallest(int length) {
  thrust::device_vector<int> keys(length);
  thrust::sequence(keys.begin(), keys.end(), length, -1);
  thrust::sort(keys.begin(), keys.end());
  return thrust::reduce(keys.begin(), keys.begin() + 1000);
}

static void time_rounds(int length, int rounds) {
  using Clock = std::chrono::steady_clock;
  long total = sum_of_smallest(length);
  auto start = Clock::now();
  for (int round = 0; round < rounds; round++) total += sum_of_smallest(length + round);
  std::chrono::duration<double> taken = Clock::now() - start;
  printf("%d keys: %ld\n", length, total);
  fprintf(stderr, "seconds for %d sorts of %d keys: %.6f\n", rounds, length, taken.count());
}

int main() {
  time_rounds(10'000, 400);
  time_rounds(1'000'000, 400);
  time_rounds(30'000'000, 40);
}
