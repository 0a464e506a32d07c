// The part of the driver's interface that the test programs use, so that they build with no toolkit.
//
// Each function is a pointer, which find_driver fills in by one of the routes that programs take.

#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

typedef uint64_t Ptr;
typedef void* Handle;
typedef struct {
  char bytes[64];
} IpcHandle;

#define MIB ((size_t)1 << 20)
#define PER_THREAD_STREAM ((Handle)2)

// The name, the suffix of the exported symbol, and the parameters.
#define FUNCTIONS(F)                                                   \
  F(cuInit, , unsigned)                                                \
  F(cuDevicePrimaryCtxRetain, , Handle*, int)                          \
  F(cuDevicePrimaryCtxRelease, _v2, int)                               \
  F(cuDevicePrimaryCtxReset, _v2, int)                                 \
  F(cuDevicePrimaryCtxGetState, , int, unsigned*, int*)                \
  F(cuCtxCreate, _v2, Handle*, unsigned, int)                          \
  F(cuCtxDestroy, _v2, Handle)                                         \
  F(cuCtxSetCurrent, , Handle)                                         \
  F(cuCtxSynchronize, , void)                                          \
  F(cuMemAlloc, _v2, Ptr*, size_t)                                     \
  F(cuMemAllocPitch, _v2, Ptr*, size_t*, size_t, size_t, unsigned)     \
  F(cuMemFree, _v2, Ptr)                                               \
  F(cuMemAllocAsync, , Ptr*, size_t, Handle)                           \
  F(cuMemAllocFromPoolAsync, , Ptr*, size_t, Handle, Handle)           \
  F(cuMemFreeAsync, , Ptr, Handle)                                     \
  F(cuMemHostAlloc, , void**, size_t, unsigned)                        \
  F(cuMemAllocHost, _v2, void**, size_t)                               \
  F(cuMemFreeHost, , void*)                                            \
  F(cuMemHostGetFlags, , unsigned*, void*)                             \
  F(cuMemHostGetDevicePointer, _v2, Ptr*, void*, unsigned)             \
  F(cuMemHostRegister, _v2, void*, size_t, unsigned)                   \
  F(cuMemHostUnregister, , void*)                                      \
  F(cuMemGetInfo, _v2, size_t*, size_t*)                               \
  F(cuMemGetAddressRange, _v2, Ptr*, size_t*, Ptr)                     \
  F(cuPointerGetAttribute, , void*, int, Ptr)                          \
  F(cuPointerGetAttributes, , unsigned, int*, void**, Ptr)             \
  F(cuMemCreate, , Handle*, size_t, void*, uint64_t)                   \
  F(cuMemRelease, , Handle)                                            \
  F(cuIpcGetMemHandle, , IpcHandle*, Ptr)                              \
  F(cuIpcOpenMemHandle, _v2, Ptr*, IpcHandle, unsigned)                \
  F(cuIpcCloseMemHandle, , Ptr)                                        \
  F(cuDeviceGetDefaultMemPool, , Handle*, int)                         \
  F(cuDeviceSetMemPool, , int, Handle)                                 \
  F(cuMemPoolCreate, , Handle*, void*)                                 \
  F(cuMemPoolDestroy, , Handle)                                        \
  F(cuMemPoolGetAttribute, , Handle, int, uint64_t*)                   \
  F(cuMemPoolSetAttribute, , Handle, int, uint64_t*)                   \
  F(cuMemPoolTrimTo, , Handle, size_t)                                 \
  F(cuMemsetD8Async, , Ptr, unsigned char, size_t, Handle)             \
  F(cuMemcpyDtoHAsync, _v2, void*, Ptr, size_t, Handle)                \
  F(cuLaunchHostFunc, , Handle, void (*)(void*), void*)                \
  F(cuStreamCreate, , Handle*, unsigned)                               \
  F(cuStreamDestroy, _v2, Handle)                                      \
  F(cuStreamQuery, , Handle)                                           \
  F(cuStreamSynchronize, , Handle)                                     \
  F(cuStreamWaitEvent, , Handle, Handle, unsigned)                     \
  F(cuStreamBeginCapture, _v2, Handle, int)                            \
  F(cuStreamEndCapture, , Handle, Handle*)                             \
  F(cuEventCreate, , Handle*, unsigned)                                \
  F(cuEventRecord, , Handle, Handle)                                   \
  F(cuEventDestroy, _v2, Handle)                                       \
  F(cuGraphCreate, , Handle*, unsigned)                                \
  F(cuGraphDestroy, , Handle)                                          \
  F(cuGraphInstantiateWithFlags, , Handle*, Handle, uint64_t)          \
  F(cuGraphLaunch, , Handle, Handle)                                   \
  F(cuGraphExecDestroy, , Handle)

#define DECLARE(name, suffix, ...) static int (*name)(__VA_ARGS__);
FUNCTIONS(DECLARE)

// Ends the program unless a call succeeds.
#define MUST(call)                                                               \
  do {                                                                           \
    int status = (call);                                                         \
    if (status) exit(fprintf(stderr, "line %d: %s gave %d\n", __LINE__, #call, status)); \
  } while (0)

// ROUTE is `lookup` or `per-thread` for cuGetProcAddress, `linked`, or a name or path for dlopen.
static void find_driver(void) {
  const char* route = getenv("ROUTE") ? getenv("ROUTE") : "libcuda.so.1";
  int flags = !strcmp(route, "lookup") ? 1 : !strcmp(route, "per-thread") ? 2 : 0;
  int is_linked = !strcmp(route, "linked");
  void* driver = is_linked ? RTLD_DEFAULT : dlopen(flags ? "libcuda.so.1" : route, RTLD_NOW);
  if (!driver && !is_linked) exit(fprintf(stderr, "%s\n", dlerror()));
  int (*look_up)(const char*, void*, int, uint64_t, int*) = dlsym(driver, "cuGetProcAddress_v2");
  // The runtime, too, first asks that function for itself.
  if (flags) MUST(look_up("cuGetProcAddress", &look_up, 12000, 0, NULL));
  // Later versions have a cuCtxCreate with other parameters.
#define FIND(name, suffix, ...)                                                            \
  if (flags) MUST(look_up(#name, &name, strcmp(#name, "cuCtxCreate") ? 12000 : 11000, flags, NULL)); \
  else name = dlsym(driver, #name #suffix);
  FUNCTIONS(FIND)
}

// Returns the primary context, which it has made current.
static Handle start_driver(void) {
  Handle context;
  find_driver();
  MUST(cuInit(0));
  MUST(cuDevicePrimaryCtxRetain(&context, 0));
  MUST(cuCtxSetCurrent(context));
  return context;
}

static Handle new_stream(void) {
  Handle stream;
  MUST(cuStreamCreate(&stream, 1));
  return stream;
}
