// PYTORCH_ALLOC_CONF: the keys that still mean something, and a warning for the others.
#pragma once

#include <algorithm>
#include <array>
#include <cctype>
#include <cstring>
#include <mutex>

#include "common.h"

namespace vramp {

class Settings {
 public:
  // Call it as CUDA starts. Libraries switch `expandable_segments` off around memory that must be
  // plain, but only if they find it on. So it is set, unless the user has chosen.
  static void announce_pages() {
    std::string text = c10::CachingAllocator::getAllocatorSettings();
    // That hook registers each segment with NCCL, and PyTorch turns it off for mapped pages.
    bool registers_segments = !is_off("TORCH_NCCL_USE_TENSOR_REGISTER_ALLOCATOR_HOOK") ||
                              !is_off("NCCL_USE_TENSOR_REGISTER_ALLOCATOR_HOOK");
    if (!registers_segments && without_spaces(text).find("expandable_segments:") == text.npos) {
      text.erase(text.find_last_not_of(", ") + 1);
      AcceleratorAllocatorConfig::instance().parseArgs(text + (text.empty() ? "" : ",") +
                                                       "expandable_segments:True");
    }
  }

  // Call it before each allocation.
  void apply_memory_kind(DeviceIndex device) {
    std::atomic<bool>& is_plain = devices_[device].is_plain;
    if (C10_UNLIKELY(is_plain == AcceleratorAllocatorConfig::use_expandable_segments())) {
      std::lock_guard lock(mutex_);
      bool wanted = !AcceleratorAllocatorConfig::use_expandable_segments();
      check(vramp_set_plain(device, wanted));
      is_plain = wanted;
    }
  }

  // Call it before each use of a device that may grow the cache, since a script can change the
  // settings at any time.
  void apply(DeviceIndex device) {
    double configured = CUDAAllocatorConfig::per_process_memory_fraction();
    std::string text = c10::CachingAllocator::getAllocatorSettings();
    std::unique_lock lock(mutex_);
    bool is_new_fraction = std::exchange(devices_.at(device).configured, configured) != configured;
    std::string idle = std::exchange(text_, text) == text ? idle_keys_ : idle_keys(text);
    bool has_news = std::exchange(idle_keys_, idle) != idle && !idle.empty();
    lock.unlock();
    if (has_news) {
      TORCH_WARN("these allocator settings have no effect under vramp: ", idle);
    }
    if (is_new_fraction) {
      set_fraction(device, configured);
    }
  }

  double fraction(DeviceIndex device) {
    apply(device);
    std::lock_guard lock(mutex_);
    return devices_.at(device).fraction;
  }

  void set_fraction(DeviceIndex device, double fraction) {
    TORCH_CHECK(0 <= fraction && fraction <= 1, "invalid fraction:", fraction,
                ". Please set within [0, 1].");
    c10::cuda::CUDAGuard guard(device);
    size_t free = 0, total = 0;
    C10_CUDA_CHECK(cudaMemGetInfo(&free, &total));
    check(vramp_set_limit(device, fraction < 1 ? static_cast<size_t>(fraction * total) : SIZE_MAX));
    std::lock_guard lock(mutex_);
    devices_.at(device).fraction = fraction;
  }

  static AllocatorConfigInfo describe() {
    AllocatorConfigInfo config{};
    config.garbage_collection_threshold =
        AcceleratorAllocatorConfig::garbage_collection_threshold();
    config.max_split_size = AcceleratorAllocatorConfig::max_split_size();
    config.pinned_num_register_threads = CUDAAllocatorConfig::pinned_num_register_threads();
    config.expandable_segments = AcceleratorAllocatorConfig::use_expandable_segments();
    config.release_lock_on_malloc = CUDAAllocatorConfig::release_lock_on_cudamalloc();
    config.pinned_use_host_register = true;
    config.last_allocator_settings = c10::CachingAllocator::getAllocatorSettings();
    config.roundup_power2_divisions = AcceleratorAllocatorConfig::roundup_power2_divisions();
    set_pinned_thresholds(config);
    return config;
  }

 private:
  struct OfDevice {
    double configured = 1;
    double fraction = 1;
    std::atomic<bool> is_plain{false};
  };

  // PyTorch's parser skips white space.
  static std::string without_spaces(std::string text) {
    auto is_space = [](unsigned char letter) { return std::isspace(letter); };
    text.erase(std::remove_if(text.begin(), text.end(), is_space), text.end());
    return text;
  }

  // As PyTorch's process groups read their switches.
  static bool is_off(const char* variable) {
    std::string value = c10::utils::get_env(variable).value_or("");
    return value.empty() || std::strchr("0nNfF", value[0]) != nullptr;
  }

  static std::string idle_keys(const std::string& settings) {
    std::string text = without_spaces(settings);
    std::string idle;
    for (const char* key :
         {"backend", "large_segment_size_mb", "max_split_size_mb", "max_non_split_rounding_mb",
          "garbage_collection_threshold", "roundup_power2_divisions", "release_lock_on_cudamalloc",
          "pinned_num_register_threads",
          "pinned_use_background_threads", "pinned_max_cached_size_mb",
          "expandable_segments_reserve", "pinned_use_cuda_host_register:False"}) {
      if (text.find(key) != std::string::npos) {
        idle += (idle.empty() ? "" : ", ") + std::string(key);
      }
    }
    return idle;
  }

  std::mutex mutex_;
  std::string text_, idle_keys_;
  std::array<OfDevice, C10_COMPILE_TIME_MAX_GPUS> devices_;
};

}  // namespace vramp
