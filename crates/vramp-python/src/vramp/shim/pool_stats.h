// The bytes reserved by each private pool, added up from the library's events.
#pragma once

#include <map>

#include "events.h"

namespace vramp {

class PoolStats {
 public:
  static PoolStats& get() {
    static auto* stats = new PoolStats;
    return *stats;
  }

  // Call it before a pool is made. A process that has none is spared the events.
  static void start() {
    if (kHasPoolStats && !is_started_) {
      Events::listen(Events::kPoolStats, [](const vramp_event* event) { get().count(*event); });
      is_started_ = true;
    }
  }

  // Call it before each allocation. A page counts as small if a small request made the pool grow.
  static void note_request(size_t size) {
    if (kHasPoolStats && is_started_) {
      is_request_small_ = size <= c10::CachingAllocator::kSmallSize;
    }
  }

  void copy_into(DeviceStats& stats, DeviceIndex device) {
    for_each(device,
             [&](MempoolId_t pool, StatArray& reserved) { set_pool_stats(stats, pool, reserved); });
  }

  // `reset` is a member of Stat, such as `reset_peak`.
  void reset(DeviceIndex device, void (c10::CachingAllocator::Stat::*reset)()) {
    for_each(device, [&](MempoolId_t, StatArray& reserved) {
      std::for_each(reserved.begin(), reserved.end(), std::mem_fn(reset));
    });
  }

 private:
  using StatType = c10::CachingAllocator::StatType;

  struct Page {
    StatArray* reserved;
    StatType kind;
  };

  template <typename Visit>
  void for_each(DeviceIndex device, Visit visit) {
    std::lock_guard lock(mutex_);
    for (auto& [pool, reserved] : pools_[device]) {
      visit(pool, reserved);
    }
  }

  // The library's own pools, for captures that nobody announced, have a `first` of all ones.
  // PyTorch hashes an id by that half alone, and its table would double in size for every few of
  // them.
  static bool is_pytorchs(vramp_pool_id pool) {
    return mempool_id(pool) != MempoolId_t{0, 0} && pool.first != UINT64_MAX;
  }

  void count(const vramp_event& event) {
    if (event.action == VRAMP_ACTION_RESERVED && is_pytorchs(event.pool)) {
      std::lock_guard lock(mutex_);
      Page page{&pools_[event.device][mempool_id(event.pool)],
                is_request_small_ ? StatType::SMALL_POOL : StatType::LARGE_POOL};
      pages_[event.ptr] = page;
      for (StatType kind : {StatType::AGGREGATE, page.kind}) {
        (*page.reserved)[static_cast<size_t>(kind)].increase(event.size);
      }
    } else if (event.action == VRAMP_ACTION_RELEASED) {
      // By its address, since the library may have forgotten a released pool by now.
      std::lock_guard lock(mutex_);
      if (auto page = pages_.extract(event.ptr)) {
        for (StatType kind : {StatType::AGGREGATE, page.mapped().kind}) {
          (*page.mapped().reserved)[static_cast<size_t>(kind)].decrease(event.size);
        }
      }
    }
  }

  static inline std::atomic<bool> is_started_{false};
  static inline thread_local bool is_request_small_ = false;
  ForkSafeMutex<PoolStats> mutex_;
  // As under PyTorch, a deleted pool stays listed, with its peak and totals.
  std::map<DeviceIndex, std::map<MempoolId_t, StatArray>> pools_;
  std::unordered_map<void*, Page> pages_;
};

}  // namespace vramp
