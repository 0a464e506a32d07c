// Keeping cuBLAS's workspaces out of regions.
//
// PyTorch allocates one at a stream's first matrix product, and uses it for every later one. In a region
// it would go to sleep, and take all other products on that stream with it.
#pragma once

#include "callers.h"
#include "common.h"

namespace vramp {

// Tensors are allocated from libtorch_cpu, so that the size alone never decides.
inline bool is_cublas_workspace(size_t size, const void* return_address) {
  static const Code code("libtorch_cuda.so");
  auto size_by = [](const char* symbol) {
    // It is not linked, since the shim must also load without it.
    static void* library = dlopen("libtorch_cuda.so", RTLD_LAZY | RTLD_NOLOAD);
    return reinterpret_cast<size_t (*)()>(dlsym(library, symbol));
  };
  static auto of_cublas = size_by("_ZN2at4cuda22getChosenWorkspaceSizeEv");
  static auto of_cublas_lt = size_by("_ZN2at4cuda26getCUDABlasLtWorkspaceSizeEv");
  return code.contains(return_address) &&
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
