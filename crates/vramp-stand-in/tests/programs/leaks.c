// Usage: leaks clean|planted|growing
//
// Each line that leaks ends in a comment with what the leak check must say of it.

#include "driver.h"

#include <sys/wait.h>
#include <unistd.h>

// Closing it ends the child.
static int ends_child;

// Returns a handle to memory that a child holds.
static IpcHandle of_a_child(void) {
  int there[2], back[2];
  IpcHandle handle;
  MUST(pipe(there) || pipe(back));
  if (!fork()) {
    Ptr ptr;
    close(there[1]);
    start_driver();
    MUST(cuMemAlloc(&ptr, 2 * MIB));
    MUST(cuIpcGetMemHandle(&handle, ptr));
    MUST(write(back[1], &handle, sizeof handle) != sizeof handle || read(there[0], &handle, 1));
    exit(cuMemFree(ptr));
  }
  MUST(read(back[0], &handle, sizeof handle) != sizeof handle);
  ends_child = there[1];
  return handle;
}

static void one_of_each(int is_clean) {
  IpcHandle handle = of_a_child();
  Ptr plain, ordered, opened;
  Handle stream, event, graph, executable;
  void *pinned, *own = aligned_alloc(4096, MIB);
  start_driver();
  MUST(cuMemAlloc(&plain, 3 * MIB));                        // 1 device block of 3.00 MiB
  MUST(cuStreamCreate(&stream, 1));                         // 1 stream
  MUST(cuMemAllocAsync(&ordered, 2 * MIB, stream));         // 1 device block of 2.00 MiB
  MUST(cuMemAllocHost(&pinned, MIB));                       // 1 pinned block of 1.00 MiB
  MUST(cuMemHostRegister(own, MIB, 0));                     // 1 registration of 1.00 MiB
  MUST(cuIpcOpenMemHandle(&opened, handle, 1));             // 1 IPC mapping
  MUST(cuEventCreate(&event, 0));                           // 1 event
  MUST(cuStreamBeginCapture(stream, 0));
  MUST(cuMemsetD8Async(plain, 0, MIB, stream));
  MUST(cuStreamEndCapture(stream, &graph));                 // 1 graph
  MUST(cuGraphInstantiateWithFlags(&executable, graph, 0));  // 1 executable graph
  if (is_clean) {
    MUST(cuGraphExecDestroy(executable) || cuGraphDestroy(graph) || cuEventDestroy(event));
    MUST(cuIpcCloseMemHandle(opened) || cuMemHostUnregister(own) || cuMemFreeHost(pinned));
    MUST(cuMemFreeAsync(ordered, stream) || cuStreamDestroy(stream) || cuMemFree(plain));
  }
  close(ends_child);
  wait(NULL);
}

// A server whose model and bounded cache are no leak, and whose sessions are, though it frees all.
static void serve(int keeps_sessions) {
  enum { LAYERS = 100, CACHED = 20, REQUESTS = 600 };
  Ptr model[LAYERS], cache[CACHED] = {0}, sessions[REQUESTS] = {0}, scratch;
  start_driver();
  for (int i = 0; i < LAYERS; i++) MUST(cuMemAlloc(&model[i], 4096));
  for (int i = 0; i < REQUESTS; i++) {
    MUST(cuMemAllocAsync(&scratch, MIB, NULL));
    MUST(cuMemFreeAsync(cache[i % CACHED], NULL));
    MUST(cuMemAllocAsync(&cache[i % CACHED], 4096, NULL));
    if (keeps_sessions) MUST(cuMemAllocAsync(&sessions[i], 4096, NULL));  // kept growing
    MUST(cuMemFreeAsync(scratch, NULL));
    MUST(cuStreamSynchronize(NULL));
  }
  for (int i = 0; i < REQUESTS; i++) MUST(cuMemFree(sessions[i]));
  for (int i = 0; i < CACHED; i++) MUST(cuMemFree(cache[i]));
  for (int i = 0; i < LAYERS; i++) MUST(cuMemFree(model[i]) || cuCtxSynchronize());
}

int main(int count, char** arguments) {
  const char* mode = count > 1 ? arguments[1] : "clean";
  one_of_each(strcmp(mode, "planted"));
  serve(!strcmp(mode, "growing"));
}
