// Times an allocation and a free on a stream, with sizes from 512 bytes to 4 MiB.

#include "driver.h"

#include <time.h>

static double now(void) {
  struct timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return time.tv_sec + time.tv_nsec / 1e9;
}

int main(void) {
  enum { WARM_UP = 10000, PAIRS = 500000 };
  Handle pool;
  uint64_t all = UINT64_MAX;
  double start = 0;
  start_driver();
  // The driver's pool is at its best if it never gives memory back.
  MUST(cuDeviceGetDefaultMemPool(&pool, 0) || cuMemPoolSetAttribute(pool, 4, &all));
  Handle stream = new_stream();
  for (unsigned pair = 0; pair < WARM_UP + PAIRS; pair++) {
    Ptr ptr;
    if (pair == WARM_UP) start = now();
    MUST(cuMemAllocAsync(&ptr, (size_t)512 << pair % 14, stream) || cuMemFreeAsync(ptr, stream));
  }
  MUST(cuStreamSynchronize(stream));
  fprintf(stderr, "seconds for %d pairs: %.6f\n", PAIRS, now() - start);
}
