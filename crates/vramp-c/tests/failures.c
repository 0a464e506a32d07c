// Fails each driver call of the library's flows in turn, once and from then on, on the simulator.
// A process has one library, so each trial is a child. The compiler is given SETTINGS.

#include <stdio.h>
#include <stdlib.h>
#include <sys/wait.h>
#include <unistd.h>

#include "vramp.h"

#define MIB ((size_t)1 << 20)
#define CHECK(condition)                                                             \
  if (!(condition)) {                                                                \
    fprintf(stderr, "line %d: %s (%s)\n", __LINE__, #condition, vramp_last_error()); \
    _exit(BROKEN);                                                                   \
  }
#define MAY_FAIL(call) CHECK((call) != VRAMP_STATUS_INTERNAL)

// A sanitizer exits with 1.
enum { NONE_FAILED = 10, SOME_FAILED, BROKEN, BLOCKS = 8 };
int cudaDeviceSynchronize(void);
int cudaMemGetInfo(size_t*, size_t*);
int cudaStreamCreateWithPriority(CUstream*, unsigned, int);
int cudaMemsetAsync(void*, int, size_t, CUstream);
void simulated_failure(uint64_t passing, bool is_lasting);
uint64_t simulated_end_of_failures(void);
uint64_t simulated_hazards(void);

static const vramp_pool_id POOL = {0, 7};
static CUstream registered, stranger;

static void* written(size_t size, CUstream stream) {
  void* ptr = vramp_malloc(size, 0, stream);
  if (ptr) {
    cudaMemsetAsync(ptr, 1, 256, stream);
  } else {
    CHECK(vramp_last_status() != VRAMP_STATUS_OK && vramp_last_status() != VRAMP_STATUS_INTERNAL);
  }
  return ptr;
}

static void free_block(void* ptr) {
  CHECK(vramp_delete(ptr) == VRAMP_STATUS_OK);
}

static void grows_moves_and_trims(void) {
  void* blocks[BLOCKS];
  for (int index = 0; index < BLOCKS; index++) {
    blocks[index] = written(32 * MIB, registered);
  }
  for (int index = 0; index < BLOCKS; index += 2) {
    free_block(blocks[index]);
  }
  free_block(written(100 * MIB, registered));
  vramp_empty_cache();
  for (int index = 1; index < BLOCKS; index += 2) {
    MAY_FAIL(vramp_record_stream(blocks[index], 0, stranger));
    free_block(blocks[index]);
  }
  free_block(written(40 * MIB, stranger));
}

static bool accepts(void* data, CUstream stream) {
  return stream == data;
}

static bool uses_a_pool(void) {
  if (vramp_pool_retain(0, POOL) != VRAMP_STATUS_OK) {
    return false;
  }
  if (vramp_pool_begin_filter(0, POOL, accepts, registered, NULL) == VRAMP_STATUS_OK) {
    free_block(written(3 * MIB, registered));
    free_block(written(9 * MIB, registered));
    MAY_FAIL(vramp_pool_end(0, POOL));
  }
  if (vramp_pool_begin_capture(0, POOL, registered) == VRAMP_STATUS_OK) {
    MAY_FAIL(vramp_pool_end(0, POOL));
  }
  return true;
}

static void pins(void) {
  void* host = vramp_host_malloc(3 * MIB, 0);
  if (host) {
    MAY_FAIL(vramp_host_record_stream(host, 0, stranger));
    CHECK(vramp_host_free(host) == VRAMP_STATUS_OK);
  }
  MAY_FAIL(vramp_host_trim());
}

static void open_handle(void* opened, const uint8_t* handle, size_t len, size_t offset) {
  (void)offset;
  MAY_FAIL(vramp_open_shared(0, handle, len, opened));
}

static void shares(void) {
  void *ptr = written(20 * MIB, registered), *opened = NULL;
  MAY_FAIL(vramp_share(ptr, open_handle, &opened));
  if (opened) {
    MAY_FAIL(vramp_close_shared(opened));
  }
  free_block(ptr);
}

static size_t free_memory(void) {
  size_t free, total;
  CHECK(cudaMemGetInfo(&free, &total) == 0);
  return free;
}

// The thread that serves shared pages may take a moment to let go of one.
static bool all_returns(size_t free_before) {
  for (int attempt = 0; attempt < 2000; attempt++) {
    vramp_host_stats host;
    vramp_stats stats;
    CHECK(cudaDeviceSynchronize() == 0);
    vramp_empty_cache();
    CHECK(vramp_host_trim() == 0 && vramp_host_get_stats(&host, sizeof host) == 0);
    CHECK(vramp_get_stats(0, &stats, sizeof stats) == 0);
    uint64_t counted = stats.all.reserved_bytes.current + stats.all.active_blocks.current;
    if (counted + host.pinned_bytes.current == 0 && free_memory() == free_before) {
      return true;
    }
    usleep(1000);
  }
  return false;
}

static int trial(uint64_t passing, bool is_lasting) {
  CHECK(cudaStreamCreateWithPriority(&registered, 1, 0) == 0);
  CHECK(cudaStreamCreateWithPriority(&stranger, 1, 0) == 0);
  CHECK(vramp_configure(SETTINGS) == VRAMP_STATUS_OK);
  size_t free_before = free_memory();
  simulated_failure(passing, is_lasting);
  MAY_FAIL(vramp_register_stream(0, registered));
  grows_moves_and_trims();
  bool has_pool = uses_a_pool();
  pins();
  shares();
  MAY_FAIL(has_pool ? vramp_pool_release(0, POOL) : VRAMP_STATUS_OK);
  vramp_empty_cache();
  uint64_t failed = simulated_end_of_failures();
  // This opens the device if that has failed so far.
  CHECK(vramp_register_stream(0, registered) == VRAMP_STATUS_OK);
  CHECK(all_returns(free_before) && simulated_hazards() == 0);
  CHECK(vramp_unregister_stream(0, registered) == VRAMP_STATUS_OK);
  return failed > 0 ? SOME_FAILED : NONE_FAILED;
}

// Prints the number of trials.
int main(void) {
  int trials = 0;
  for (int is_lasting = 0; is_lasting < 2; is_lasting++) {
    for (int passing = 0, outcome = SOME_FAILED; outcome == SOME_FAILED; passing++, trials++) {
      int status;
      if (fork() == 0) {
        _exit(trial(passing, is_lasting));
      }
      outcome = wait(&status) > 0 && WIFEXITED(status) ? WEXITSTATUS(status) : BROKEN;
      if (outcome != NONE_FAILED && outcome != SOME_FAILED) {
        fprintf(stderr, "after %d calls, %s\n", passing, is_lasting ? "from then on" : "once");
        return 1;
      }
    }
  }
  printf("%d", trials);
  return 0;
}
