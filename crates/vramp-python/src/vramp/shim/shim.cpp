// Puts both allocators in the place of PyTorch's. It is compiled against the user's own PyTorch,
// because the virtual tables change between its releases.

#include "device_allocator.h"
#include "host_allocator.h"

namespace {

void install() {
  using namespace vramp;
  CUDAAllocator* previous = get();
  TORCH_CHECK(!previous->initialized(), "CUDA has started already");
  TORCH_CHECK(previous->name() != "pluggable", "another allocator has been plugged in");
  // Tensors may be freed until the very end of the process, so neither is ever destroyed.
  auto* device_allocator = new DeviceAllocator(previous);
  auto* host_allocator = new HostAllocator(at::getHostAllocator(at::kCUDA));
  device_allocator->activate();
  at::setHostAllocator(at::kCUDA, host_allocator);
}

}  // namespace

// Returns null, or why nothing was changed.
extern "C" __attribute__((visibility("default"))) const char* vramp_torch_install() noexcept {
  static std::string failure;
  try {
    install();
    return nullptr;
  } catch (const c10::Error& error) {
    failure = error.msg();
  } catch (const std::exception& error) {
    failure = error.what();
  }
  return failure.c_str();
}
