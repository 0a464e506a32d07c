// Letting a `backend` key in PyTorch's settings pass.
//
// Whenever PyTorch parses that key, it insists that the allocator in use has that name. The parser is
// the only code in libc10_cuda that decides anything by the name, so calls from there are given the
// name of the allocator that vramp replaced.
#pragma once

#include <link.h>

#include <cstdint>
#include <cstring>
#include <utility>

namespace vramp {

inline bool is_in_c10_cuda(const void* code) {
  using Range = std::pair<uintptr_t, uintptr_t>;
  static const Range library = [] {
    Range found;
    auto visit = [](dl_phdr_info* info, size_t, void* found) {
      for (int index = 0; index < info->dlpi_phnum; index++) {
        const auto& part = info->dlpi_phdr[index];
        if (part.p_type == PT_LOAD && part.p_flags & PF_X &&
            std::strstr(info->dlpi_name, "libc10_cuda.so") != nullptr) {
          uintptr_t start = info->dlpi_addr + part.p_vaddr;
          *static_cast<Range*>(found) = {start, start + part.p_memsz};
        }
      }
      return 0;
    };
    dl_iterate_phdr(visit, &found);
    return found;
  }();
  auto address = reinterpret_cast<uintptr_t>(code);
  return library.first <= address && address < library.second;
}

}  // namespace vramp
