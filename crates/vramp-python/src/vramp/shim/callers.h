// Telling which of PyTorch's libraries has made a call.
#pragma once

#include <dlfcn.h>
#include <link.h>

#include <cstdint>
#include <cstring>

namespace vramp {

// The code of a library that has been loaded.
class Code {
 public:
  explicit Code(const char* library) : library_(library) {
    dl_iterate_phdr(visit, this);
  }

  // One exported function of it, or nothing if there is none of that name.
  Code(void* library, const char* symbol) {
    Dl_info info;
    void* entry = nullptr;
    if (void* start = dlsym(library, symbol); start && dladdr1(start, &info, &entry, RTLD_DL_SYMENT)) {
      start_ = reinterpret_cast<uintptr_t>(start);
      end_ = start_ + static_cast<ElfW(Sym)*>(entry)->st_size;
    }
  }

  bool contains(const void* return_address) const {
    auto address = reinterpret_cast<uintptr_t>(return_address);
    return start_ <= address && address < end_;
  }

 private:
  static int visit(dl_phdr_info* info, size_t, void* data) {
    auto* code = static_cast<Code*>(data);
    for (int index = 0; index < info->dlpi_phnum; index++) {
      const auto& part = info->dlpi_phdr[index];
      if (part.p_type == PT_LOAD && part.p_flags & PF_X &&
          std::strstr(info->dlpi_name, code->library_) != nullptr) {
        code->start_ = info->dlpi_addr + part.p_vaddr;
        code->end_ = code->start_ + part.p_memsz;
      }
    }
    return 0;
  }

  const char* library_ = nullptr;
  uintptr_t start_ = 0, end_ = 0;
};

}  // namespace vramp
