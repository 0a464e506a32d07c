// Spills as a C program would. It is linked with CUDA's runtime, real or simulated.

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "vramp.h"

#define MIB ((size_t)1 << 20)
#define CHECK(condition)                                                    \
  if (!(condition)) {                                                       \
    printf("line %d: %s (%s)\n", __LINE__, #condition, vramp_last_error()); \
    exit(1);                                                                \
  }
#define OK(call) CHECK((call) == 0)

enum { TO_HOST = 2 };
int cudaGetDeviceCount(int*);
int cudaDeviceSynchronize(void);
int cudaMemsetAsync(void*, int, size_t, CUstream);
int cudaMemcpyAsync(void*, const void*, size_t, int, CUstream);

static vramp_stats stats(void) {
  vramp_stats now;
  OK(vramp_get_stats(0, &now, sizeof now));
  return now;
}

static char byte_at(const char* ptr) {
  char byte = 0;
  OK(cudaMemcpyAsync(&byte, ptr, 1, TO_HOST, NULL));
  OK(cudaDeviceSynchronize());
  return byte;
}

static void add_spilled(void* sum, const vramp_segment* segment) {
  *(size_t*)sum += segment->spilled_size;
}

int main(void) {
  int devices;
  size_t bytes = 0;
  OK(cudaGetDeviceCount(&devices));
  OK(vramp_configure("limit:100MiB,spill:200MiB"));
  CHECK(vramp_get_spill_limit(&bytes) == 0 && bytes == 200 * MIB);
  CHECK(vramp_cold_leave() == VRAMP_STATUS_INVALID_ARGUMENT);
  // The warning is part of the output.
  dup2(1, 2);

  char* ballast = vramp_malloc(60 * MIB, 0, NULL);
  OK(vramp_no_spill_enter());
  CHECK(!vramp_malloc(60 * MIB, 0, NULL) && strstr(vramp_last_error(), "scope without spill"));
  OK(vramp_no_spill_leave());
  char* mixed = vramp_malloc(60 * MIB, 0, NULL);
  OK(cudaMemsetAsync(mixed, 7, 60 * MIB, NULL));
  CHECK(stats().spilled_bytes == 20 * MIB && stats().all.reserved_bytes.peak == 100 * MIB);
  bytes = 0;
  CHECK(vramp_visit_segments(0, add_spilled, &bytes) == 0 && bytes == 20 * MIB);
  CHECK(!vramp_malloc(200 * MIB, 0, NULL) && strstr(vramp_last_error(), "exceed `spill`"));

  OK(vramp_delete(ballast));
  OK(vramp_cold_enter(0));
  void* state = vramp_malloc(10 * MIB, 0, NULL);
  OK(vramp_cold_leave());
  CHECK(stats().spilled_bytes == 30 * MIB);
  CHECK(vramp_unspill(0, true, &bytes) == 0 && bytes == 20 * MIB);
  CHECK(stats().spilled_bytes == 10 * MIB && stats().all.reserved_bytes.current == 60 * MIB);
  CHECK(byte_at(mixed) == 7 && byte_at(mixed + 60 * MIB - 1) == 7);

  OK(vramp_delete(mixed));
  OK(vramp_delete(state));
  vramp_empty_cache();
  CHECK(stats().spilled_bytes + stats().all.reserved_bytes.current == 0);
  CHECK(stats().peak_spilled_bytes == 30 * MIB);
  CHECK(vramp_reset_peaks(0) == 0 && stats().peak_spilled_bytes == 0);
  return 0;
}
