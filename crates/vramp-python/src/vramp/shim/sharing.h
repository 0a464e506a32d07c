// The handles by which tensors pass between processes.
//
// PyTorch's own begin with a version and a kind. Kind `c` then has a cudaIpcMemHandle_t. Kind `e` has
// a header and the descriptors of pages of one size, which the receiver copies from the sender. PyTorch
// reads no further, so the library's handle follows, for a receiver under vramp. Pages of several sizes
// have the library's handle alone.
#pragma once

#include <unistd.h>

#include "common.h"

namespace vramp {

class Sharing {
 public:
  static ShareableHandle share(void* ptr) {
    vramp_range segment;
    vramp_status status = vramp_find_segment(ptr, &segment);
    if (status == VRAMP_STATUS_UNSUPPORTED) {
      return share_pages(ptr);
    }
    check(status);
    cudaIpcMemHandle_t handle;
    C10_CUDA_CHECK(cudaIpcGetMemHandle(&handle, segment.ptr));
    // This kind is the same in every release, so the oldest version lets all of them open it.
    return {static_cast<char*>(ptr) - static_cast<char*>(segment.ptr),
            std::string{2, kPlain} + bytes_of(handle)};
  }

  // Null if the handle is for PyTorch's own allocator to open.
  static std::shared_ptr<void> open(const std::string& handle) {
    size_t start = handle.size() > 1 && handle[1] == kPages ? handle.find(kMagic) : 0;
    if (start == std::string::npos || handle.compare(start, 4, kMagic) != 0) {
      return nullptr;
    }
    void* ptr = nullptr;
    auto bytes = reinterpret_cast<const uint8_t*>(handle.data() + start);
    check(vramp_open_shared(c10::cuda::current_device(), bytes, handle.size() - start, &ptr));
    return {ptr, [](void* ptr) { warn_unless_ok(vramp_close_shared(ptr)); }};
  }

 private:
  static constexpr char kPlain = 'c', kPages = 'e';
  static constexpr char kMagic[] = "VRMP";

  template <typename Value>
  static std::string bytes_of(const Value& value) {
    return {reinterpret_cast<const char*>(&value), sizeof value};
  }

  static ShareableHandle share_pages(void* ptr) {
    ShareableHandle shared;
    auto keep = [](void* shared, const uint8_t* handle, size_t len, size_t offset) noexcept {
      *static_cast<ShareableHandle*>(shared) = {static_cast<ptrdiff_t>(offset),
                                                std::string(handle, handle + len)};
    };
    check(vramp_share(ptr, keep, &shared));
    if (vramp_export_pages(ptr, prepend_pytorchs, &shared.handle) != VRAMP_STATUS_OK) {
      warn_that_receiver_needs_vramp(vramp_last_error());
    }
    return shared;
  }

  static void prepend_pytorchs(void* handle, const int* descriptors, size_t count,
                               size_t page_size) noexcept {
    std::string own = std::string{kShareVersion, kPages} + bytes_of<int64_t>(getpid()) +
                      bytes_of(page_size) + bytes_of(count);
    if (kShareNamesHandleType) {
      own += bytes_of(static_cast<int64_t>(Expandable_Segments_Handle_Type::POSIX_FD));
    }
    own.append(reinterpret_cast<const char*>(descriptors), count * sizeof(int));
    static_cast<std::string*>(handle)->insert(0, own);
  }

  // Nothing in a handle can change the error of a receiver without vramp. So the sender explains it,
  // unless its receivers have shown that they have vramp.
  static void warn_that_receiver_needs_vramp(const std::string& reason) {
    if (!vramp_has_receivers(c10::cuda::current_device())) {
      TORCH_WARN_ONCE(
          "vramp: only a process under vramp can open a tensor that is being sent, because ", reason,
          ". Any other fails with \"received sharable handle from a future version of torch\". Run "
          "the receiver under vramp too, or allocate the tensor with expandable_segments:False, as "
          "in `with vramp.torch.plain_memory():`");
    }
  }
};

}  // namespace vramp
