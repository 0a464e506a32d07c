// Usage: fill MIB [abandon]. It takes that much in blocks of 16 MiB, of both sorts, and says how much it got.

#include "driver.h"

int main(int count, char** arguments) {
  size_t wanted = count > 1 ? atoi(arguments[1]) : 0, got = 0;
  start_driver();
  Handle stream = new_stream(), abandoned = new_stream();
  // As after an error, a capture is never ended.
  if (count > 2) MUST(cuStreamBeginCapture(abandoned, 2) || cuStreamDestroy(abandoned));
  for (Ptr ptr; got < wanted; got += 16) {
    if (got % 32 ? cuMemAlloc(&ptr, 16 * MIB) : cuMemAllocAsync(&ptr, 16 * MIB, stream)) break;
    MUST(cuMemsetD8Async(ptr, 1, 16 * MIB, stream));
  }
  MUST(cuCtxSynchronize());
  printf("%zu MiB\n", got);
}
