// Prints what a program can see of the driver's allocation calls. It must print the same alone and
// under `vramp run`, so it prints no address and no figure that depends on timing.
//
// Usage: contract [CASE...]. Each case runs in a process of its own.

#include "driver.h"

#include <pthread.h>
#include <signal.h>
#include <sys/wait.h>
#include <unistd.h>

#define SHOW(value) printf("  %s: %lld\n", #value, (long long)(value))

enum { MEMORY_TYPE = 2, DEVICE_POINTER = 3, BUFFER_ID = 7, IS_MANAGED = 8, ORDINAL = 9 };
enum { IS_IPC_CAPABLE = 10, RANGE_START = 11, RANGE_SIZE = 12, POOL = 17 };
enum { THRESHOLD = 4, RESERVED = 5, USED = 7, USED_HIGH = 8 };
enum { GLOBAL = 0, RELAXED = 2 };

static Handle context, one, other;
static const size_t SIZES[] = {1, 300, 4097, MIB + 1, 5 * MIB + 512, 70 * MIB};
#define EACH_SIZE for (const size_t* size = SIZES; size < SIZES + 6; size++)

static Ptr plain(size_t size) {
  Ptr ptr;
  MUST(cuMemAlloc(&ptr, size));
  return ptr;
}

static Ptr ordered(size_t size, Handle stream) {
  Ptr ptr;
  MUST(cuMemAllocAsync(&ptr, size, stream));
  return ptr;
}

static unsigned char* pinned(size_t size) {
  void* host;
  MUST(cuMemAllocHost(&host, size));
  return host;
}

static int byte_at(Ptr ptr, Handle stream) {
  unsigned char byte;
  MUST(cuMemcpyDtoHAsync(&byte, ptr, 1, stream));
  MUST(cuStreamSynchronize(stream));
  return byte;
}

// The attribute, or its error as a negative number.
static int64_t attribute(Ptr ptr, int which) {
  int64_t value = 0;
  int status = cuPointerGetAttribute(&value, which, ptr);
  return status ? -status : value;
}

static uint64_t of_pool(Handle pool, int which) {
  uint64_t value;
  MUST(cuMemPoolGetAttribute(pool, which, &value));
  return value;
}

static size_t free_bytes(void) {
  size_t free, total;
  MUST(cuMemGetInfo(&free, &total));
  return free;
}

static void nap(void* unused) {
  (void)unused;
  usleep(100000);
}

// The stream's later work starts in a tenth of a second.
static void delay(Handle stream) {
  MUST(cuLaunchHostFunc(stream, nap, NULL));
}

static void make_wait(Handle waiting, Handle stream) {
  Handle event;
  MUST(cuEventCreate(&event, 2));
  MUST(cuEventRecord(event, stream));
  MUST(cuStreamWaitEvent(waiting, event, 0));
  MUST(cuEventDestroy(event));
}

static void errors(void) {
  Ptr ptr = plain(4096), out = 7;
  unsigned char* host = pinned(4096);
  void* none;
  size_t pitch;
  SHOW(cuMemAlloc(&out, 0));
  SHOW(cuMemAlloc(NULL, 64));
  SHOW(cuMemAlloc(&out, (size_t)1 << 40));
  SHOW(cuMemAlloc(&out, SIZE_MAX));
  SHOW(cuMemAllocPitch(&out, &pitch, 64, 64, 3));
  SHOW(cuMemAllocAsync(&out, 0, one));
  SHOW(out);
  SHOW(cuMemAllocAsync(NULL, 64, one));
  SHOW(cuMemAllocAsync(&out, (size_t)1 << 40, one));
  SHOW(cuMemHostAlloc(&none, 0, 0));
  SHOW(cuMemHostAlloc(&none, 64, 0x100));
  SHOW(cuMemFree(0));
  SHOW(cuMemFreeAsync(0, one));
  SHOW(cuMemFreeHost(NULL));
  SHOW(cuMemFree(ptr + 512));
  SHOW(cuMemFree((Ptr)host));
  SHOW(cuMemFreeHost((void*)ptr));
  SHOW(cuMemFreeHost(host + 512));
  SHOW(cuMemFree(ptr));
  SHOW(cuMemFree(ptr));
  SHOW(cuMemFreeHost(host));
  SHOW(cuMemFreeHost(host));
  SHOW(cuMemGetInfo(NULL, NULL));
  MUST(cuCtxSetCurrent(NULL));
  SHOW(cuMemAlloc(&out, 64));
  SHOW(cuMemHostAlloc(&none, 64, 0));
  SHOW(cuMemGetInfo(&pitch, &pitch));
}

static void alignment(void) {
  EACH_SIZE {
    Ptr ptr;
    size_t pitch;
    MUST(cuMemAllocPitch(&ptr, &pitch, *size % MIB + 1, 3, 4));
    SHOW(pitch);
    SHOW(ptr % 512);
    SHOW((plain(*size) | plain(*size)) % 512);
    SHOW((ordered(*size, one) | ordered(*size, one)) % 512);
    SHOW(((Ptr)pinned(*size) | (Ptr)pinned(*size)) % 512);
  }
}

static void describe(Ptr ptr, size_t size) {
  Ptr last = ptr + size - 1, start = 0, range_start = 0;
  size_t len = 0, range_size = 0;
  int status = cuMemGetAddressRange(&start, &len, last);
  printf("  %zu bytes: range %d %d %zu;", size, status, start == ptr, len);
  status = cuPointerGetAttributes(2, (int[]){RANGE_START, RANGE_SIZE},
                                  (void*[]){&range_start, &range_size}, last);
  printf(" attributes %d %d %zu;", status, range_start == ptr, range_size);
  printf(" start %d, size %ld, own pointer %d, one id %d;", attribute(last, RANGE_START) == (int64_t)ptr,
         attribute(last, RANGE_SIZE), attribute(last, DEVICE_POINTER) == (int64_t)last,
         attribute(last, BUFFER_ID) == attribute(ptr, BUFFER_ID));
  printf(" type %ld, managed %ld, device %ld, IPC %ld, in a pool %d\n", attribute(last, MEMORY_TYPE),
         attribute(last, IS_MANAGED), attribute(last, ORDINAL), attribute(last, IS_IPC_CAPABLE),
         attribute(last, POOL) > 0);
}

static void queries(void) {
  EACH_SIZE {
    describe(plain(*size), *size);
    describe(ordered(*size, one), *size);
    describe((Ptr)pinned(*size), *size);
  }
  Ptr freed = plain(5 * MIB), mapped;
  int64_t id = attribute(freed, BUFFER_ID);
  MUST(cuMemFree(freed));
  SHOW(attribute(freed, MEMORY_TYPE));
  SHOW(cuMemGetAddressRange(&mapped, NULL, freed));
  SHOW(attribute(plain(5 * MIB), BUFFER_ID) == id);
  for (unsigned asked = 0, flags; asked < 8; asked++) {
    void* host;
    // For a small block the driver gives the flags of the first block in its page.
    MUST(cuMemHostAlloc(&host, 4 * MIB, asked));
    MUST(cuMemHostGetFlags(&flags, host));
    MUST(cuMemHostGetDevicePointer(&mapped, host, 0));
    SHOW(flags);
    SHOW(attribute(mapped, MEMORY_TYPE));
  }
}

// Programs read the result of an asynchronous copy after nothing but a free.
static void frees_wait(void) {
  unsigned char* host = pinned(1);
  Ptr source = plain(64);
  for (int value = 1; value <= 4; value++) {
    Ptr device = plain(4 * MIB);
    void* another = pinned(4 * MIB);
    delay(one);
    MUST(cuMemsetD8Async(source, value, 64, one));
    MUST(cuMemcpyDtoHAsync(host, source, 1, one));
    MUST(value % 2 ? cuMemFree(device) : cuMemFreeHost(another));
    SHOW(*host);
  }
}

static void ordered_calls_do_not_wait(void) {
  MUST(cuMemFreeAsync(ordered(MIB, one), one));
  delay(one);
  MUST(cuMemFreeAsync(ordered(MIB, one), one));
  SHOW(cuStreamQuery(one));
}

// The block's last work is on `other`, and must not land in what `one` gets next.
static void free_on_another_stream(void) {
  for (int is_plain = 0; is_plain < 2; is_plain++) {
    Ptr old = is_plain ? plain(4 * MIB) : ordered(4 * MIB, one);
    make_wait(other, one);
    delay(other);
    MUST(cuMemsetD8Async(old, 1, 4 * MIB, other));
    SHOW(cuMemFreeAsync(old, other));
    Ptr next = is_plain ? plain(4 * MIB) : ordered(4 * MIB, one);
    MUST(cuMemsetD8Async(next, 2, 4 * MIB, one));
    MUST(cuCtxSynchronize());
    SHOW(byte_at(next, one));
    SHOW(cuMemFree(next));
  }
}

static void* free_and_allocate(void* ptr) {
  MUST(cuCtxSetCurrent(context));
  delay(PER_THREAD_STREAM);
  MUST(cuMemsetD8Async((Ptr)ptr, 1, MIB, PER_THREAD_STREAM));
  SHOW(cuMemFreeAsync((Ptr)ptr, PER_THREAD_STREAM));
  Ptr own = ordered(MIB, PER_THREAD_STREAM);
  MUST(cuMemsetD8Async(own, 3, MIB, PER_THREAD_STREAM));
  return (void*)own;
}

static void free_on_another_thread(void) {
  pthread_t thread;
  void* theirs;
  Ptr old = ordered(MIB, NULL);
  MUST(cuStreamSynchronize(NULL));
  MUST(pthread_create(&thread, NULL, free_and_allocate, (void*)old));
  MUST(pthread_join(thread, &theirs));
  Ptr next = ordered(MIB, one);
  MUST(cuMemsetD8Async(next, 2, MIB, one));
  MUST(cuCtxSynchronize());
  SHOW(byte_at(next, one));
  SHOW(byte_at((Ptr)theirs, NULL));
  SHOW(cuMemFreeAsync((Ptr)theirs, NULL));
}

// Loops take a shortcut, which must see every change of stream, pool and capture.
static void repeated_calls(void) {
  Handle pool, graph;
  int properties[22] = {1, 0, 1};
  MUST(cuMemPoolCreate(&pool, properties));
  for (int round = 0; round < 3; round++) {
    Handle stream = new_stream();
    for (int i = 0; i < 4; i++) MUST(cuMemFreeAsync(ordered(4096, stream), stream));
    Ptr ptr = ordered(4096, stream);
    SHOW(of_pool(pool, USED));
    MUST(cuDeviceSetMemPool(0, pool));
    MUST(cuMemFreeAsync(ordered(4096, stream), stream));
    MUST(cuStreamBeginCapture(stream, RELAXED));
    SHOW(cuMemFreeAsync(ptr, stream));
    MUST(cuStreamEndCapture(stream, &graph));
    MUST(cuMemFreeAsync(ptr, stream) || cuStreamSynchronize(stream) || cuStreamDestroy(stream));
    SHOW(of_pool(pool, USED));
  }
}

static void destroyed_streams(void) {
  for (int value = 1; value <= 3; value++) {
    Handle stream = new_stream();
    Ptr kept = ordered(MIB, stream), freed = ordered(MIB, stream);
    delay(stream);
    MUST(cuMemsetD8Async(kept, value, MIB, stream));
    MUST(cuMemsetD8Async(freed, 9, MIB, stream));
    MUST(cuMemFreeAsync(freed, stream));
    make_wait(one, stream);
    SHOW(cuStreamDestroy(stream));
    SHOW(byte_at(kept, one));
    SHOW(cuMemFreeAsync(kept, one));
  }
}

static void pools(void) {
  Handle pool, standard;
  int properties[22] = {1, 0, 1};
  uint64_t all = UINT64_MAX, zero = 0;
  Ptr ptr;
  MUST(cuDeviceGetDefaultMemPool(&standard, 0));
  MUST(cuMemPoolCreate(&pool, properties));
  MUST(cuMemPoolSetAttribute(pool, THRESHOLD, &all));
  MUST(cuMemAllocFromPoolAsync(&ptr, 3 * MIB, pool, one));
  SHOW(attribute(ptr, POOL) == (int64_t)pool);
  SHOW(attribute(ordered(MIB, one), POOL) == (int64_t)standard);
  MUST(cuDeviceSetMemPool(0, pool));
  Ptr second = ordered(2 * MIB, one);
  SHOW(attribute(second, POOL) == (int64_t)pool);
  SHOW(of_pool(pool, THRESHOLD));
  SHOW(of_pool(pool, USED));
  SHOW(of_pool(pool, RESERVED) >= 5 * MIB);
  SHOW(of_pool(standard, USED));
  MUST(cuMemFreeAsync(ptr, one));
  MUST(cuStreamSynchronize(one));
  SHOW(of_pool(pool, USED));
  SHOW(of_pool(pool, USED_HIGH));
  MUST(cuMemFreeAsync(second, one));
  MUST(cuStreamSynchronize(one));
  SHOW(cuMemPoolSetAttribute(pool, USED_HIGH, &zero));
  SHOW(of_pool(pool, USED_HIGH));
  SHOW(cuMemPoolTrimTo(pool, 0));
  SHOW(of_pool(pool, RESERVED));
  ptr = ordered(MIB, one);
  SHOW(cuMemPoolDestroy(pool));
  SHOW(attribute(ordered(MIB, one), POOL) == (int64_t)standard);
  MUST(cuMemsetD8Async(ptr, 5, MIB, one));
  SHOW(byte_at(ptr, one));
  SHOW(cuMemFreeAsync(ptr, one));
}

// What a graph allocates is its own, however the stream's memory is used between its launches.
static void captures(void) {
  Handle graph, executable;
  unsigned char* host = pinned(1);
  Ptr before = ordered(MIB, one), out;
  MUST(cuMemFreeAsync(ordered(MIB, one), one));
  MUST(cuStreamBeginCapture(one, RELAXED));
  Ptr inside = ordered(MIB, one);
  MUST(cuMemsetD8Async(inside, 1, MIB, one));
  MUST(cuMemcpyDtoHAsync(host, inside, 1, one));
  SHOW(cuMemFreeAsync(inside, one));
  SHOW(cuMemFree(plain(MIB)));
  SHOW(cuMemFreeAsync(ordered(MIB, other), other));
  SHOW(cuStreamEndCapture(one, &graph));
  MUST(cuGraphInstantiateWithFlags(&executable, graph, 0));
  Ptr after = ordered(MIB, one);
  MUST(cuMemsetD8Async(after, 2, MIB, one));
  MUST(cuGraphLaunch(executable, one));
  SHOW(byte_at(after, one));
  SHOW(*host);

  MUST(cuStreamBeginCapture(one, RELAXED));
  SHOW(cuMemFreeAsync(before, one));
  SHOW(cuStreamEndCapture(one, &graph));
  Ptr earlier = plain(MIB);
  MUST(cuStreamBeginCapture(one, GLOBAL));
  SHOW(cuMemAlloc(&out, MIB));
  SHOW(cuStreamEndCapture(one, &graph));
  MUST(cuStreamBeginCapture(one, GLOBAL));
  SHOW(cuMemFree(earlier));
  SHOW(cuStreamEndCapture(one, &graph));
  SHOW(cuMemFree(earlier));
  SHOW(cuMemFreeAsync(before, one));
}

static void* allocate_and_end(void* unused) {
  (void)unused;
  MUST(cuCtxSetCurrent(context));
  return (void*)ordered(MIB, PER_THREAD_STREAM);
}

// The last block of a thread that has ended is freed beside a capture, and then memory is short.
static void beside_a_capture(void) {
  pthread_t thread;
  void* theirs;
  Handle graph;
  Ptr ptr;
  size_t half = free_bytes() / 2;
  MUST(cuMemFreeAsync(ordered(MIB, other), other));
  MUST(pthread_create(&thread, NULL, allocate_and_end, NULL) || pthread_join(thread, &theirs));
  Ptr large = plain(half + 64 * MIB), spare = plain(half / 16);
  MUST(cuCtxSynchronize());
  MUST(cuStreamBeginCapture(one, RELAXED));
  SHOW(cuMemFreeAsync((Ptr)theirs, other));
  SHOW(cuMemFree(large));
  SHOW(cuMemFree(spare));
  SHOW(cuMemAlloc(&ptr, 2 * half - half / 32));
  SHOW(cuStreamEndCapture(one, &graph));
}

static void leave(int signal) {
  exit(signal != SIGUSR1);
}

static void* signal_soon(void* thread) {
  usleep(30000);
  return (void*)(intptr_t)pthread_kill((pthread_t)thread, SIGUSR1);
}

// A signal's handler calls exit while its thread waits in a free.
static void exit_during_a_free(void) {
  pthread_t thread;
  Ptr ptr = plain(MIB);
  MUST(cuMemFreeAsync(ordered(MIB, PER_THREAD_STREAM), PER_THREAD_STREAM));
  signal(SIGUSR1, leave);
  delay(one);
  MUST(pthread_create(&thread, NULL, signal_soon, (void*)pthread_self()));
  MUST(cuMemFree(ptr));
  pause();
}

static void another_context(void) {
  Handle own;
  Ptr of_primary = plain(MIB);
  MUST(cuCtxCreate(&own, 0, 0));
  Ptr of_own = plain(MIB);
  SHOW(cuMemFreeAsync(ordered(MIB, NULL), NULL));
  SHOW(cuMemFree(of_primary));
  MUST(cuCtxDestroy(own));
  MUST(cuCtxSetCurrent(context));
  SHOW(attribute(of_own, MEMORY_TYPE));
  SHOW(cuMemFree(plain(MIB)));
}

static void free_of_exported_memory_does_not_wait(void) {
  IpcHandle handle;
  size_t most = free_bytes() / 4 * 3;
  Ptr ptr = plain(most);
  MUST(cuIpcGetMemHandle(&handle, ptr));
  delay(one);
  MUST(cuMemsetD8Async(ptr, 1, MIB, one));
  SHOW(cuMemFreeAsync(ptr, one));
  SHOW(cuStreamQuery(one));
  MUST(cuCtxSynchronize());
  usleep(300000);
  SHOW(free_bytes() > most);
  SHOW(cuMemFree(plain(most)));
}

static void context_ends(void) {
  unsigned flags;
  int is_active;
  size_t at_first = free_bytes();
  for (int by_reset = 0; by_reset < 2; by_reset++) {
    Ptr device = plain(512 * MIB), host = (Ptr)pinned(MIB);
    MUST(cuMemFreeAsync(ordered(512 * MIB, NULL), NULL));
    MUST(cuCtxSynchronize());
    SHOW(by_reset ? cuDevicePrimaryCtxReset(0) : cuDevicePrimaryCtxRelease(0));
    MUST(cuDevicePrimaryCtxGetState(0, &flags, &is_active));
    SHOW(is_active);
    MUST(cuDevicePrimaryCtxRetain(&context, 0));
    MUST(cuCtxSetCurrent(context));
    SHOW(attribute(device, MEMORY_TYPE));
    SHOW(attribute(host, MEMORY_TYPE));
    SHOW(free_bytes() + 64 * MIB > at_first);
    device = ordered(MIB, NULL);
    MUST(cuMemsetD8Async(device, 6, MIB, NULL));
    SHOW(byte_at(device, NULL));
    SHOW(cuMemFree(device));
  }
}

static void forked(void) {
  Ptr ptr = plain(MIB), out;
  MUST(cuMemFree(plain(MIB)));
  MUST(cuMemFreeAsync(ordered(MIB, one), one));
  MUST(cuMemsetD8Async(ptr, 7, MIB, one));
  if (!fork()) {
    SHOW(cuMemAlloc(&out, MIB));
    // A short request can succeed from the driver's pool, though the child can use no memory.
    SHOW(cuMemAllocAsync(&out, 256 * MIB, one) != 0);
    SHOW(cuMemFree(ptr));
    exit(0);
  }
  int status;
  wait(&status);
  SHOW(status);
  SHOW(byte_at(ptr, one));
}

static void idle_memory_is_free(void) {
  size_t at_first = free_bytes(), most = at_first / 4 * 3 / (2 * MIB) * (2 * MIB);
  int properties[8] = {1, 0, 1};
  for (int is_plain = 0; is_plain < 2; is_plain++) {
    Handle page;
    Ptr ptr = is_plain ? plain(most) : ordered(most, one);
    SHOW(free_bytes() < at_first / 2);
    MUST(is_plain ? cuMemFree(ptr) : cuMemFreeAsync(ptr, one));
    MUST(cuCtxSynchronize());
    SHOW(free_bytes() + 64 * MIB > at_first);
    SHOW(cuMemCreate(&page, most, properties, 0) ?: cuMemRelease(page));
  }
}

// A handle names its block, also where the driver has put two in one page.
static void classic_ipc(void) {
  int there[2], back[2];
  IpcHandle handle;
  char done;
  MUST(pipe(there) || pipe(back));
  if (!fork()) {
    start_driver();
    close(there[1]);
    for (Ptr ptr; read(there[0], &handle, sizeof handle) > 0;) {
      MUST(cuIpcOpenMemHandle(&ptr, handle, 1));
      SHOW(byte_at(ptr, NULL));
      SHOW(cuIpcCloseMemHandle(ptr));
      MUST(write(back[1], "", 1) != 1);
    }
    exit(0);
  }
  close(back[1]);
  start_driver();
  int value = 0;
  EACH_SIZE {
    Ptr neighbour = plain(*size), ptr = plain(*size);
    MUST(cuMemsetD8Async(neighbour, 99, *size, NULL));
    MUST(cuMemsetD8Async(ptr, ++value, *size, NULL));
    MUST(cuCtxSynchronize());
    MUST(cuIpcGetMemHandle(&handle, ptr));
    MUST(write(there[1], &handle, sizeof handle) != sizeof handle || read(back[0], &done, 1) != 1);
    SHOW(cuMemFree(ptr));
  }
  SHOW(cuIpcGetMemHandle(&handle, ordered(4 * MIB, NULL)));
  close(there[1]);
  wait(NULL);
}

static Ptr of_a_static_object;

static void destroy_it(void) {
  SHOW(cuMemFree(of_a_static_object));
}

// Its destructor was registered before the driver started, and so runs after the driver's own.
static void frees_at_exit(void) {
  atexit(destroy_it);
  start_driver();
  of_a_static_object = plain(MIB);
}

#define CASE(name) {#name, name}
static const struct {
  const char* name;
  void (*run)(void);
} CASES[] = {
    CASE(errors), CASE(alignment), CASE(queries), CASE(frees_wait), CASE(ordered_calls_do_not_wait),
    CASE(free_on_another_stream), CASE(free_on_another_thread), CASE(repeated_calls), CASE(destroyed_streams), CASE(pools),
    CASE(captures), CASE(beside_a_capture), CASE(exit_during_a_free), CASE(frees_at_exit),
    CASE(another_context), CASE(context_ends), CASE(forked), CASE(idle_memory_is_free),
    CASE(classic_ipc), CASE(free_of_exported_memory_does_not_wait),
};

int main(int count, char** names) {
  int failures = 0, status;
  setvbuf(stdout, NULL, _IOLBF, 0);
  for (size_t i = 0; i < sizeof CASES / sizeof *CASES; i++) {
    int is_wanted = count == 1;
    for (int named = 1; named < count; named++) is_wanted |= !strcmp(names[named], CASES[i].name);
    if (!is_wanted) continue;
    puts(CASES[i].name);
    if (!fork()) {
      alarm(60);
      int starts_the_driver = CASES[i].run == classic_ipc || CASES[i].run == frees_at_exit;
      if (!starts_the_driver) context = start_driver(), one = new_stream(), other = new_stream();
      CASES[i].run();
      exit(0);
    }
    wait(&status);
    SHOW(status);
    failures += status != 0;
  }
  return failures;
}
