// Uses the library as a C program would. It is linked with CUDA's runtime, real or simulated.
// Built with -DNO_GPU it needs neither, and checks what happens on a machine with no GPU.

#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#include "vramp.h"

#define MIB ((size_t)1 << 20)
#define CHECK(condition)                                                             \
  if (!(condition)) {                                                                \
    fprintf(stderr, "line %d: %s (%s)\n", __LINE__, #condition, vramp_last_error()); \
    exit(1);                                                                         \
  }
#define OK(call) CHECK((call) == 0)

static void refuses_bad_input(void) {
  CHECK(vramp_malloc(0, 0, NULL) == NULL && vramp_last_status() == VRAMP_STATUS_OK);
  vramp_free(NULL, 0, 0, NULL);
  CHECK(vramp_last_status() == VRAMP_STATUS_OK);
  CHECK(vramp_malloc(8, -1, NULL) == NULL && vramp_last_status() == VRAMP_STATUS_NO_DEVICE);
  CHECK(vramp_malloc(8, 63, NULL) == NULL && vramp_last_status() == VRAMP_STATUS_NO_DEVICE);
  CHECK(vramp_delete((void*)512) == VRAMP_STATUS_UNKNOWN_POINTER &&
        strstr(vramp_last_error(), "0x200"));
  CHECK(vramp_host_free((void*)512) == VRAMP_STATUS_UNKNOWN_POINTER);
  CHECK(vramp_close_shared((void*)512) == VRAMP_STATUS_UNKNOWN_POINTER);
  CHECK(vramp_configure("limt:1") == VRAMP_STATUS_INVALID_ARGUMENT &&
        strstr(vramp_last_error(), "limt"));
  CHECK(vramp_configure(NULL) == VRAMP_STATUS_INVALID_ARGUMENT);
  CHECK(vramp_get_stats(0, NULL, 8) == VRAMP_STATUS_INVALID_ARGUMENT);
  CHECK(vramp_layout_restore(NULL) == VRAMP_STATUS_INVALID_ARGUMENT);
  vramp_layout_destroy(NULL);
  vramp_empty_cache();
}

#ifdef NO_GPU

int main(void) {
  refuses_bad_input();
  CHECK(getenv("NCCL_GRAPH_REGISTER") != NULL);
  CHECK(vramp_malloc(8, 0, NULL) == NULL && vramp_last_status() == VRAMP_STATUS_NO_DEVICE);
  CHECK(vramp_host_malloc(8, 0) == NULL && strstr(vramp_last_error(), "CUDA"));
  return 0;
}

#else

enum { TO_DEVICE = 1, TO_HOST = 2, ON_DEVICE = 3, NON_BLOCKING = 1, RELAXED = 2 };
int cudaGetDeviceCount(int*);
int cudaDeviceSynchronize(void);
int cudaStreamCreateWithPriority(CUstream*, unsigned, int);
int cudaStreamDestroy(CUstream);
int cudaStreamSynchronize(CUstream);
int cudaMemsetAsync(void*, int, size_t, CUstream);
int cudaMemcpyAsync(void*, const void*, size_t, int, CUstream);
int cudaStreamBeginCapture(CUstream, int);
int cudaStreamEndCapture(CUstream, void**);
int cudaGraphInstantiateWithFlags(void**, void*, unsigned long long);
int cudaGraphLaunch(void*, CUstream);
int cudaEventCreateWithFlags(void**, unsigned);
int cudaEventRecord(void*, CUstream);
int cudaStreamWaitEvent(CUstream, void*, unsigned);
int cudaMalloc(void**, size_t);
int cudaFree(void*);
int cudaGraphDestroy(void*);
int cudaGraphExecDestroy(void*);
__attribute__((weak)) uint64_t simulated_hazards(void);
__attribute__((weak)) void simulated_failure(uint64_t passing, bool is_lasting);
__attribute__((weak)) uint64_t simulated_end_of_failures(void);

static CUstream new_stream(void) {
  CUstream stream;
  OK(cudaStreamCreateWithPriority(&stream, NON_BLOCKING, 0));
  return stream;
}

static vramp_usage usage(void) {
  vramp_stats stats;
  OK(vramp_get_stats(0, &stats, sizeof stats));
  return stats.all;
}

static char byte_at(const void* ptr, CUstream stream) {
  char byte = 0;
  OK(cudaMemcpyAsync(&byte, ptr, 1, TO_HOST, stream));
  OK(cudaStreamSynchronize(stream));
  return byte;
}

// The driver does not identify the default stream while a stream that blocks it is captured.
static void opens_the_device_during_a_capture(void) {
  CUstream per_thread = (CUstream)2;
  void* graph;
  OK(cudaStreamBeginCapture(per_thread, 0));
  OK(vramp_set_limit(0, SIZE_MAX));
  OK(cudaStreamEndCapture(per_thread, &graph));
  OK(cudaGraphDestroy(graph));

  // Recording a block's own stream must not hold it back, however far that stream is behind.
  for (int round = 0; round < 100; round++) {
    void* ptr = vramp_malloc(1000, 0, NULL);
    OK(cudaMemsetAsync(ptr, round, 1000, NULL));
    OK(vramp_record_stream(ptr, 0, NULL));
    OK(vramp_delete(ptr));
    CHECK(usage().active_blocks.current == 0);
  }
  OK(vramp_reset_totals(0));
}

static void caches_and_counts(void) {
  CUstream stream = new_stream();
  OK(vramp_register_stream(0, stream));
  char* ptr = vramp_malloc(1000, 0, stream);
  vramp_block block;
  OK(vramp_find(ptr + 999, &block, sizeof block));
  CHECK(block.ptr == ptr && block.size == 1000 && block.capacity == 1024 && block.stream == stream);
  CHECK(vramp_delete(ptr + 1) == VRAMP_STATUS_UNKNOWN_POINTER &&
        usage().requested_bytes.current == 1000);
  CHECK(vramp_unregister_stream(0, stream) == VRAMP_STATUS_IN_USE);
  CHECK(vramp_configure("limit:1GiB") == VRAMP_STATUS_IN_USE);
  vramp_free(ptr, 1000, 0, stream);
  CHECK(vramp_delete(ptr) == VRAMP_STATUS_UNKNOWN_POINTER && vramp_malloc(1000, 0, stream) == ptr);
  OK(vramp_delete(ptr));
  OK(vramp_unregister_stream(0, stream));
  OK(cudaStreamDestroy(stream));

  uint64_t older_struct[5] = {9, 9, 9, 9, 9};
  OK(vramp_get_stats(0, (vramp_stats*)older_struct, sizeof(vramp_counter)));
  CHECK(older_struct[0] == 0 && older_struct[2] == 2 && older_struct[4] == 9);
}

// Or the caller would destroy a stream that a block still needs.
static void a_failed_unregistration_forgets_no_block(void) {
  CUstream stream = new_stream();
  OK(vramp_register_stream(0, stream));
  void* ptr = vramp_malloc(1000, 0, stream);
  simulated_failure(0, true);
  CHECK(vramp_unregister_stream(0, stream) != VRAMP_STATUS_OK && simulated_end_of_failures() > 0);
  CHECK(vramp_unregister_stream(0, stream) == VRAMP_STATUS_IN_USE);
  OK(vramp_delete(ptr));
  OK(vramp_unregister_stream(0, stream));
  OK(cudaStreamDestroy(stream));
}

static void keeps_to_a_limit(void) {
  OK(vramp_set_limit(0, 64 * MIB));
  CHECK(vramp_malloc(65 * MIB, 0, NULL) == NULL &&
        vramp_last_status() == VRAMP_STATUS_OUT_OF_MEMORY);
  OK(vramp_set_limit(0, SIZE_MAX));
  CHECK(vramp_malloc(SIZE_MAX, 0, NULL) == NULL &&
        vramp_last_status() == VRAMP_STATUS_OUT_OF_MEMORY);
  void* ptr = vramp_malloc(65 * MIB, 0, NULL);
  CHECK(ptr != NULL && vramp_delete(ptr) == VRAMP_STATUS_OK);
}

// The driver gives a new stream the handle of the last, whose work may still be running.
static void takes_any_stream_handle(bool says_when_it_ends) {
  CUstream last = NULL;
  size_t changes_of_handle = 0;
  OK(vramp_set_limit(0, 1024 * MIB));
  OK(vramp_trim(0) | vramp_reset_peaks(0));
  for (int round = 0; round < 100; round++) {
    CUstream special[] = {NULL, (CUstream)1, (CUstream)2};
    CUstream stream = round < 3 ? special[round] : new_stream();
    changes_of_handle += stream != last;
    last = stream;
    char* ptr = vramp_malloc(32 * MIB, 0, stream);
    OK(cudaMemsetAsync(ptr, round, 32 * MIB, stream));
    CHECK(round % 10 > 0 || byte_at(ptr + 32 * MIB - 1, stream) == round);
    OK(says_when_it_ends ? vramp_end_stream(0, stream) : 0);
    OK(says_when_it_ends && round % 4 == 0 ? cudaDeviceSynchronize() : 0);
    OK(round < 3 ? 0 : cudaStreamDestroy(stream));
    vramp_free(ptr, 32 * MIB, 0, stream);
  }
  // Without a word, only the reuse of its handle shows that a stream is destroyed. Such streams
  // hold at most as much as is left for other libraries.
  size_t most = says_when_it_ends ? 256 : 544 + 32 * changes_of_handle;
  CHECK(usage().reserved_bytes.peak <= most * MIB);
  OK(vramp_set_limit(0, SIZE_MAX));
}

static void captures(int is_announced) {
  vramp_pool_id pool = {0, 7};
  CUstream stream = new_stream();
  char* host = vramp_host_malloc(MIB, 0);
  void *graph, *exec;
  if (is_announced) {
    CHECK(vramp_pool_begin_capture(0, pool, stream) == VRAMP_STATUS_INVALID_ARGUMENT);
    OK(vramp_pool_retain(0, pool));
    CHECK(vramp_pool_begin_capture(0, pool, NULL) == VRAMP_STATUS_CAPTURE);
    OK(vramp_pool_begin_capture(0, pool, stream));
    CHECK(vramp_pool_release(0, pool) == VRAMP_STATUS_IN_USE);
  }
  OK(cudaStreamBeginCapture(stream, 0));
  char *scratch = vramp_malloc(MIB, 0, stream), *output = vramp_malloc(MIB, 0, stream);
  OK(cudaMemcpyAsync(scratch, host, MIB, TO_DEVICE, stream));
  OK(vramp_host_record_stream(host + 1, 0, stream));
  OK(cudaMemcpyAsync(output, scratch, MIB, ON_DEVICE, stream));
  OK(vramp_delete(scratch));
  CHECK(vramp_malloc(MIB, 0, stream) == scratch && vramp_delete(scratch) == VRAMP_STATUS_OK);
  OK(cudaStreamEndCapture(stream, &graph));
  OK(is_announced ? vramp_pool_end(0, pool) : 0);
  OK(cudaGraphInstantiateWithFlags(&exec, graph, 0));
  OK(cudaGraphDestroy(graph));

  memset(host, 5, MIB);
  OK(vramp_host_free(host));
  vramp_empty_cache();
  OK(vramp_host_trim());
  OK(cudaGraphLaunch(exec, stream));
  OK(cudaGraphExecDestroy(exec));
  OK(is_announced ? vramp_pool_release(0, pool) : 0);
  CHECK(byte_at(output, stream) == 5 && vramp_delete(output) == VRAMP_STATUS_OK);
  OK(cudaStreamDestroy(stream));
}

// Each gets a pool, which has room only if the warm-up's memory, and then the last graph's, is
// reused.
static void recaptures_unannounced_within_a_limit(void) {
  CUstream stream = new_stream();
  vramp_stats stats;
  OK(vramp_trim(0) | vramp_set_limit(0, 400 * MIB) | vramp_reset_totals(0));
  OK(vramp_delete(vramp_malloc(256 * MIB, 0, stream)));
  for (int round = 0; round < 10; round++) {
    void* graph;
    OK(cudaStreamBeginCapture(stream, 0));
    void* scratch = vramp_malloc(256 * MIB, 0, stream);
    CHECK(scratch != NULL);
    OK(cudaMemsetAsync(scratch, 1, 256 * MIB, stream) | vramp_delete(scratch));
    OK(cudaStreamEndCapture(stream, &graph));
    OK(cudaGraphDestroy(graph));
    // The driver reports a graph's end from a thread of its own.
    usleep(20000);
  }
  OK(vramp_get_stats(0, &stats, sizeof stats));
  CHECK(stats.all.reserved_bytes.added < 3 * 256 * MIB);
  OK(vramp_set_limit(0, SIZE_MAX) | cudaStreamDestroy(stream));
}

typedef struct {
  void *forked, *done, *scratch;
  // Waited for twice: when the branch has been captured, and when the capture has ended.
  pthread_barrier_t* barrier;
} Branch;

static void capture_branch(Branch* branch, CUstream stream) {
  OK(cudaStreamWaitEvent(stream, branch->forked, 0));
  branch->scratch = vramp_malloc(4096, 0, stream);
  OK(cudaMemsetAsync(branch->scratch, 1, 4096, stream));
  OK(vramp_delete(branch->scratch));
  CHECK(vramp_malloc(4096, 0, stream) == branch->scratch);
  OK(vramp_delete(branch->scratch) | cudaEventRecord(branch->done, stream));
}

static void* capture_branch_on_own_stream(void* branch) {
  capture_branch(branch, (CUstream)2);
  pthread_barrier_wait(((Branch*)branch)->barrier);
  pthread_barrier_wait(((Branch*)branch)->barrier);
  return NULL;
}

// Both branches' streams have one handle: the driver reuses it, or it is the per-thread default's.
static void gives_parallel_branches_different_bytes(bool is_per_thread) {
  vramp_pool_id pool = {0, 8};
  CUstream origin = new_stream();
  pthread_barrier_t barriers[2];
  pthread_t threads[2];
  Branch branches[2];
  void *forked, *graph, *exec;
  OK(cudaEventCreateWithFlags(&forked, 0));
  OK(vramp_pool_retain(0, pool) | vramp_pool_begin_capture(0, pool, origin));
  OK(cudaStreamBeginCapture(origin, RELAXED) | cudaEventRecord(forked, origin));
  for (int index = 0; index < 2; index++) {
    Branch* branch = &branches[index];
    *branch = (Branch){.forked = forked, .barrier = &barriers[index]};
    OK(cudaEventCreateWithFlags(&branch->done, 0));
    if (is_per_thread) {
      OK(pthread_barrier_init(branch->barrier, NULL, 2));
      OK(pthread_create(&threads[index], NULL, capture_branch_on_own_stream, branch));
      pthread_barrier_wait(branch->barrier);
    } else {
      CUstream stream = new_stream();
      capture_branch(branch, stream);
      OK(cudaStreamDestroy(stream));
    }
    OK(cudaStreamWaitEvent(origin, branch->done, 0));
  }
  OK(cudaStreamEndCapture(origin, &graph));
  OK(vramp_pool_end(0, pool));
  for (int index = 0; is_per_thread && index < 2; index++) {
    pthread_barrier_wait(&barriers[index]);
    OK(pthread_join(threads[index], NULL));
  }
  CHECK(branches[0].scratch != branches[1].scratch);
  OK(cudaGraphInstantiateWithFlags(&exec, graph, 0));
  OK(cudaGraphLaunch(exec, origin));
  OK(cudaGraphExecDestroy(exec) | cudaGraphDestroy(graph));
  OK(vramp_pool_release(0, pool) | cudaStreamDestroy(origin));
}

// Each of the two streams allocates from its own pool, whichever of them was seen last.
static void routes_two_streams_of_one_capture_to_their_own_pools(void) {
  vramp_pool_id pools[2] = {{0, 9}, {0, 10}};
  CUstream streams[2] = {new_stream(), new_stream()};
  void *event, *graph;
  OK(cudaEventCreateWithFlags(&event, 0));
  for (int index = 0; index < 2; index++) {
    OK(vramp_pool_retain(0, pools[index]));
    OK(vramp_pool_begin_capture(0, pools[index], streams[index]));
  }
  OK(cudaStreamBeginCapture(streams[0], RELAXED));
  OK(cudaEventRecord(event, streams[0]));
  OK(cudaStreamWaitEvent(streams[1], event, 0));
  for (int turn = 0; turn < 4; turn++) {
    vramp_block block;
    void* ptr = vramp_malloc(4096, 0, streams[turn % 2]);
    OK(vramp_find(ptr, &block, sizeof block));
    OK(vramp_delete(ptr));
    CHECK(memcmp(&block.pool, &pools[turn % 2], sizeof block.pool) == 0);
  }
  OK(cudaEventRecord(event, streams[1]));
  OK(cudaStreamWaitEvent(streams[0], event, 0));
  OK(cudaStreamEndCapture(streams[0], &graph));
  OK(cudaGraphDestroy(graph));
  for (int index = 0; index < 2; index++) {
    OK(vramp_pool_end(0, pools[index]));
    OK(vramp_pool_release(0, pools[index]));
    OK(cudaStreamDestroy(streams[index]));
  }
}

// With no bound on a trim's wait, an event that cannot be recorded must not be waited for.
static void a_trim_reports_a_failing_driver(void) {
  CUstream stream = new_stream();
  OK(vramp_register_stream(0, stream));
  void* ptr = vramp_malloc(4096, 0, NULL);
  OK(vramp_record_stream(ptr, 0, stream));
  simulated_failure(0, true);
  OK(vramp_delete(ptr));
  CHECK(vramp_trim(0) == VRAMP_STATUS_FAILED && simulated_end_of_failures() < 100);
  CHECK(usage().active_blocks.current == 0);
  OK(vramp_unregister_stream(0, stream));
  OK(cudaStreamDestroy(stream));
}

static void a_stream_keeps_its_memory_through_refusals_and_new_registrations(void) {
  CUstream stream = new_stream();
  OK(vramp_trim(0) | vramp_register_stream(0, stream));
  void* first = vramp_malloc(32 * MIB, 0, stream);
  OK(vramp_delete(first));
  for (int round = 0; round < 5; round++) {
    void* live = vramp_malloc(8, 0, stream);
    CHECK(vramp_unregister_stream(0, stream) == VRAMP_STATUS_IN_USE);
    CHECK(vramp_malloc(32 * MIB, 0, stream) == first);
    OK(cudaMemsetAsync(first, round, 32 * MIB, stream));
    OK(vramp_delete(first) | vramp_delete(live));
    OK(vramp_unregister_stream(0, stream));
    OK(vramp_register_stream(0, stream));
  }
  OK(vramp_unregister_stream(0, stream));
  OK(cudaStreamDestroy(stream));
}

static void a_registered_stream_leaves_its_memory_to_the_next(void) {
  OK(vramp_trim(0) | vramp_reset_peaks(0));
  for (int round = 0; round < 50; round++) {
    CUstream stream = new_stream();
    OK(vramp_register_stream(0, stream));
    char* ptr = vramp_malloc(32 * MIB, 0, stream);
    OK(cudaMemsetAsync(ptr, round, 32 * MIB, stream));
    OK(vramp_delete(ptr) | (round % 4 == 0 ? cudaDeviceSynchronize() : 0));
    OK(vramp_unregister_stream(0, stream));
    OK(cudaStreamDestroy(stream));
  }
  CHECK(usage().reserved_bytes.peak <= 256 * MIB);
}

static void open_handle(void* opened, const uint8_t* handle, size_t len, size_t offset) {
  void *first, *again;
  CHECK(vramp_open_shared(0, handle, len - 1, &first) == VRAMP_STATUS_INVALID_ARGUMENT);
  OK(vramp_open_shared(0, handle, len, &first));
  OK(vramp_open_shared(0, handle, len, &again));
  OK(vramp_close_shared(again));
  CHECK(first == again && byte_at((char*)first + offset, NULL) == 3);
  *(void**)opened = first;
}

static void shares(void) {
  char* ptr = vramp_malloc(40 * MIB, 0, NULL);
  OK(cudaMemsetAsync(ptr + 39 * MIB, 3, MIB, NULL));
  for (int round = 0; round < 2; round++) {
    void* opened;
    OK(vramp_share(ptr + 39 * MIB, open_handle, &opened));
    OK(vramp_close_shared(opened));
  }
  OK(vramp_delete(ptr));
}

static void* get_segment(void* held, size_t size) {
  void* ptr;
  OK(cudaMalloc(&ptr, size));
  *(size_t*)held += size;
  return ptr;
}

static void put_segment(void* held, void* ptr, size_t size) {
  OK(cudaFree(ptr));
  *(size_t*)held -= size;
}

static bool accepts_all(void* data, CUstream stream) {
  return data == NULL && stream == NULL;
}

static void takes_segments_from_a_source(void) {
  vramp_pool_id pool = {0, 11};
  vramp_range segment;
  size_t held = 0;
  OK(vramp_pool_retain(0, pool));
  CHECK(vramp_pool_set_source(0, pool, get_segment, NULL, &held, NULL) ==
        VRAMP_STATUS_INVALID_ARGUMENT);
  OK(vramp_pool_set_source(0, pool, get_segment, put_segment, &held, NULL));
  OK(vramp_pool_begin_filter(0, pool, accepts_all, NULL, NULL));
  char *first = vramp_malloc(3 * MIB, 0, NULL), *second = vramp_malloc(3 * MIB, 0, NULL);
  OK(vramp_pool_end(0, pool) | vramp_find_segment(second + 1, &segment));
  CHECK(segment.ptr == first && segment.size == 20 * MIB && held == 20 * MIB);
  CHECK(vramp_pool_set_unsplit(0, pool) == VRAMP_STATUS_IN_USE);
  OK(vramp_delete(first) | vramp_delete(second));
  OK(vramp_pool_release(0, pool));
  OK(vramp_pool_collect(0, pool));
  CHECK(held == 0);
}

static void gives_plain_memory_on_request(void) {
  CUstream stream = new_stream();
  vramp_range segment;
  OK(vramp_register_stream(0, stream));
  for (int is_plain = 1; is_plain >= 0; is_plain--) {
    OK(vramp_set_plain(0, is_plain));
    void* ptr = vramp_malloc(MIB, 0, stream);
    CHECK(vramp_find_segment(ptr, &segment) == (is_plain ? 0 : VRAMP_STATUS_UNSUPPORTED));
    CHECK(vramp_unregister_stream(0, stream) == VRAMP_STATUS_IN_USE);
    OK(vramp_delete(ptr));
  }
  OK(vramp_unregister_stream(0, stream));
  OK(cudaStreamDestroy(stream));
}

static void add_sleeping_bytes(void* sum, const vramp_region_stats* region) {
  *(uint64_t*)sum += region->is_asleep ? region->sleeping_bytes : 0;
}

static void sleeps_and_wakes(void) {
  const char* tags[] = {"weights", "kv", "unknown"};
  CUstream stream = new_stream();
  void* blocks[2];
  CHECK(vramp_sleep(NULL, 0, NULL, 0) == VRAMP_STATUS_INVALID_ARGUMENT);
  CHECK(vramp_region_enter("kv") == VRAMP_STATUS_INVALID_ARGUMENT);
  CHECK(vramp_region_leave() == VRAMP_STATUS_INVALID_ARGUMENT);
  CHECK(vramp_region_create("kv", 9, NULL) == VRAMP_STATUS_INVALID_ARGUMENT);
  for (int index = 0; index < 2; index++) {
    OK(vramp_region_create(tags[index], index ? VRAMP_BACKUP_NONE : VRAMP_BACKUP_HOST, NULL));
    OK(vramp_region_enter(tags[index]));
    CHECK(strcmp(vramp_region_current(), tags[index]) == 0);
    blocks[index] = vramp_malloc(20 * MIB, 0, stream);
    OK(cudaMemsetAsync(blocks[index], 7, 20 * MIB, stream));
    OK(vramp_region_leave());
  }
  CHECK(vramp_sleep(tags, 3, NULL, 0) == VRAMP_STATUS_INVALID_ARGUMENT);

  uint64_t before = usage().reserved_bytes.current, sleeping = 0;
  char byte = 0;
  vramp_stats stats;
  OK(vramp_sleep(tags, 2, NULL, 0));
  OK(vramp_get_stats(0, &stats, sizeof stats));
  OK(vramp_visit_regions(add_sleeping_bytes, &sleeping));
  CHECK(stats.all.reserved_bytes.current == before - 40 * MIB);
  CHECK(stats.sleeping_bytes == 40 * MIB && sleeping == 40 * MIB);
  CHECK(vramp_read_backup(blocks[0], 1, &byte) == 0 && byte == 7);
  CHECK(vramp_read_backup(blocks[1], 1, &byte) == VRAMP_STATUS_UNKNOWN_POINTER);
  OK(vramp_region_set_default("kv"));
  CHECK(vramp_malloc(8, 0, stream) == NULL && vramp_last_status() == VRAMP_STATUS_ASLEEP);
  OK(vramp_region_set_default(NULL));

  OK(vramp_wake(NULL, 0));
  CHECK(byte_at(blocks[0], stream) == 7 && byte_at(blocks[1], stream) == 0);
  OK(vramp_delete(blocks[0]));
  OK(vramp_delete(blocks[1]));
  OK(cudaStreamDestroy(stream));
}

static void is_harmless_in_a_forked_child(void) {
  void *ptr = vramp_malloc(8, 0, NULL), *host = vramp_host_malloc(8, 0);
  int status;
  *(char*)host = 1;
  if (fork() == 0) {
    *(char*)host += 1;
    CHECK(vramp_malloc(8, 0, NULL) == NULL && vramp_last_status() == VRAMP_STATUS_FORKED);
    CHECK(vramp_record_stream(ptr, 0, NULL) == VRAMP_STATUS_FORKED);
    vramp_empty_cache();
    _exit(vramp_delete(ptr) | vramp_host_free(host));
  }
  CHECK(wait(&status) > 0 && status == 0 && *(char*)host == 2);
  OK(vramp_delete(ptr) | vramp_host_free(host));
}

// The driver reports a graph's end from a thread of its own.
static void leaves_nothing(void) {
  vramp_host_stats host;
  for (int attempt = 0; attempt < 100; attempt++) {
    OK(cudaDeviceSynchronize());
    vramp_empty_cache();
    OK(vramp_host_trim());
    OK(vramp_host_get_stats(&host, sizeof host));
    if (usage().reserved_bytes.current + host.pinned_bytes.current == 0) {
      break;
    }
    usleep(10000);
  }
  CHECK(usage().reserved_bytes.current == 0 && usage().active_blocks.current == 0);
  CHECK(host.pinned_bytes.current == 0 && host.blocks.added == 3);
  CHECK(!simulated_hazards || simulated_hazards() == 0);
}

int main(void) {
  int devices;
  OK(cudaGetDeviceCount(&devices));
  refuses_bad_input();
  opens_the_device_during_a_capture();
  caches_and_counts();
  if (simulated_failure) {
    a_failed_unregistration_forgets_no_block();
    a_trim_reports_a_failing_driver();
  }
  keeps_to_a_limit();
  takes_any_stream_handle(true);
  takes_any_stream_handle(false);
  a_stream_keeps_its_memory_through_refusals_and_new_registrations();
  a_registered_stream_leaves_its_memory_to_the_next();
  captures(1);
  captures(0);
  recaptures_unannounced_within_a_limit();
  gives_parallel_branches_different_bytes(false);
  gives_parallel_branches_different_bytes(true);
  routes_two_streams_of_one_capture_to_their_own_pools();
  shares();
  takes_segments_from_a_source();
  gives_plain_memory_on_request();
  sleeps_and_wakes();
  is_harmless_in_a_forked_child();
  leaves_nothing();
  return 0;
}

#endif
