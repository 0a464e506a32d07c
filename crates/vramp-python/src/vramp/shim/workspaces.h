// Keeping cuBLAS's workspaces out of regions, and cuDNN's search for workspaces off the host.
//
// PyTorch allocates one for cuBLAS at a stream's first matrix product, and uses it for every later one. In
// a region it would go to sleep, and take all other products on that stream with it.
#pragma once

#include <exception>

#include "callers.h"
#include "common.h"

namespace vramp {

// It is not linked, since the shim must also load without it.
inline void* torch_cuda_library() {
  static void* library = dlopen("libtorch_cuda.so", RTLD_LAZY | RTLD_NOLOAD);
  return library;
}

// Workspaces are allocated by libtorch_cuda itself. New tensors are allocated by libtorch_cpu, and resized
// ones by one function of libtorch_cuda.
inline bool is_workspace(const void* return_address) {
  static const Code all("libtorch_cuda.so");
  static const Code resizing(torch_cuda_library(),
                             "_ZN2at6native17resize_bytes_cudaEPN3c1011StorageImplEm");
  return all.contains(return_address) && !resizing.contains(return_address);
}

// That of cuBLAS has one of two sizes.
inline bool is_cublas_workspace(size_t size, const void* return_address) {
  void* library = torch_cuda_library();
  using GetSize = size_t (*)();
  static auto of_cublas = GetSize(dlsym(library, "_ZN2at4cuda22getChosenWorkspaceSizeEv"));
  static auto of_cublas_lt = GetSize(dlsym(library, "_ZN2at4cuda26getCUDABlasLtWorkspaceSizeEv"));
  return is_workspace(return_address) &&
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

// Under `cudnn.benchmark`, PyTorch asks `cacheInfo` how much room there is, allocates the largest workspace
// that any algorithm needs within that, and halves it after each refusal. On the host that workspace would
// make the timings meaningless, and it is no part of the job's peak. While this lives, such an allocation
// cannot spill.
class WorkspaceSearch {
 public:
  static void begin() {
    is_under_way_ = true;
  }

  // The search ends with its thread's first success, or its first request for anything else.
  explicit WorkspaceSearch(const void* return_address) {
    if (C10_UNLIKELY(is_under_way_)) {
      is_under_way_ = false;
      is_probe_ = is_workspace(return_address) && vramp_no_spill_enter() == VRAMP_STATUS_OK;
    }
  }
  WorkspaceSearch(const WorkspaceSearch&) = delete;
  ~WorkspaceSearch() {
    if (C10_UNLIKELY(is_probe_)) {
      vramp_no_spill_leave();
      is_under_way_ = std::uncaught_exceptions() > 0;
    }
  }

 private:
  static inline thread_local bool is_under_way_ = false;
  bool is_probe_ = false;
};

}  // namespace vramp
