// Keeping cuBLAS's workspaces out of regions.
//
// PyTorch allocates one at a stream's first matrix product, and uses it for every later one. In a region
// it would go to sleep, and take all other products on that stream with it.
#pragma once

#include "callers.h"
#include "common.h"

namespace vramp {

// A workspace has one of two sizes, and is allocated by libtorch_cuda itself. New tensors are allocated by
// libtorch_cpu, and resized ones by one function of libtorch_cuda.
inline bool is_cublas_workspace(size_t size, const void* return_address) {
  // It is not linked, since the shim must also load without it.
  static void* library = dlopen("libtorch_cuda.so", RTLD_LAZY | RTLD_NOLOAD);
  static const Code all("libtorch_cuda.so");
  static const Code resizing(library, "_ZN2at6native17resize_bytes_cudaEPN3c1011StorageImplEm");
  using GetSize = size_t (*)();
  static auto of_cublas = GetSize(dlsym(library, "_ZN2at4cuda22getChosenWorkspaceSizeEv"));
  static auto of_cublas_lt = GetSize(dlsym(library, "_ZN2at4cuda26getCUDABlasLtWorkspaceSizeEv"));
  return all.contains(return_address) && !resizing.contains(return_address) &&
         ((of_cublas && size == of_cublas()) || (of_cublas_lt && size == of_cublas_lt()));
}

// While it lives, its thread allocates in no region.
struct OutsideRegions {
  OutsideRegions() {
    check(vramp_region_enter(nullptr));
  }
  OutsideRegions(const OutsideRegions&) = delete;
  ~OutsideRegions() {
    vramp_region_leave();
  }
};

}  // namespace vramp
