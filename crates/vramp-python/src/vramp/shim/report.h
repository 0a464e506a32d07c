// The library's statistics and segments in PyTorch's types.
#pragma once

#include <array>

#include "history.h"
#include "pool_stats.h"

namespace vramp {

// PyTorch's `inactive_split` figures: idle memory that `empty_cache` cannot return. Keeping them up
// to date would slow every call, so their peaks and totals are those of the moments of reading.
class SplitStats {
 public:
  static SplitStats& get() {
    static auto* stats = new SplitStats;
    return *stats;
  }

  void copy_into(DeviceStats& stats, DeviceIndex device) {
    vramp_unreleasable now;
    check(vramp_get_unreleasable(device, &now));
    std::lock_guard lock(mutex_);
    auto& [ranges, bytes] = devices_.at(device);
    stats.inactive_split = move_to(ranges, now.small_ranges, now.large_ranges);
    stats.inactive_split_bytes = move_to(bytes, now.small_bytes, now.large_bytes);
  }

  // `reset` is a member of Stat, such as `reset_peak`.
  void reset(DeviceIndex device, void (c10::CachingAllocator::Stat::*reset)()) {
    DeviceStats ignored;
    copy_into(ignored, device);
    std::lock_guard lock(mutex_);
    for (StatArray& stats : devices_.at(device)) {
      std::for_each(stats.begin(), stats.end(), std::mem_fn(reset));
    }
  }

 private:
  static StatArray move_to(StatArray& stats, int64_t small, int64_t large) {
    int64_t values[] = {small + large, small, large};
    for (size_t kind = 0; kind < std::size(values); kind++) {
      int64_t change = values[kind] - stats[kind].current;
      change >= 0 ? stats[kind].increase(change) : stats[kind].decrease(-change);
    }
    return stats;
  }

  std::mutex mutex_;
  std::array<std::array<StatArray, 2>, C10_COMPILE_TIME_MAX_GPUS> devices_;
};

// `rejections` are those of the refusals that PyTorch does not count as running out of memory.
inline DeviceStats device_stats(DeviceIndex device, int64_t rejections) {
  vramp_stats ours = stats_of(device);
  DeviceStats stats;
  const vramp_usage* usages[] = {&ours.all, &ours.small, &ours.large};
  for (size_t kind = 0; kind < std::size(usages); kind++) {
    const vramp_usage& usage = *usages[kind];
    stats.allocation[kind] = stat_of(usage.blocks);
    stats.segment[kind] = stat_of(usage.pages);
    stats.active[kind] = stat_of(usage.active_blocks);
    stats.allocated_bytes[kind] = stat_of(usage.allocated_bytes);
    stats.reserved_bytes[kind] = stat_of(usage.reserved_bytes);
    stats.active_bytes[kind] = stat_of(usage.active_bytes);
    stats.requested_bytes[kind] = stat_of(usage.requested_bytes);
  }
  stats.num_alloc_retries = ours.shortages;
  stats.num_ooms = std::max<int64_t>(ours.refusals - rejections, 0);
  set_oom_rejections(stats, rejections);
  stats.num_device_alloc = ours.all.pages.added;
  stats.num_device_free = ours.all.pages.removed;
  stats.max_split_size = -1;
  PoolStats::get().copy_into(stats, device);
  SplitStats::get().copy_into(stats, device);
  return stats;
}

inline SegmentInfo segment_info(const vramp_segment& segment) {
  SegmentInfo info;
  info.device = segment.device;
  info.address = reinterpret_cast<size_t>(segment.ptr);
  info.total_size = segment.size;
  info.stream = segment.stream;
  info.is_large = !segment.is_small;
  info.is_expandable = segment.is_mapped;
  info.owner_private_pool_id = mempool_id(segment.pool);
  // NCCL's ranks register a pool's segments in this order, since their addresses may differ.
  set_registration_counter(info, static_cast<int32_t>(segment.serial & INT32_MAX));
  if (segment.is_mapped) {
    set_reservation(info, segment.reservation, segment.reservation_size);
  }
  for (size_t index = 0; index < segment.block_count; index++) {
    const vramp_segment_block& ours = segment.blocks[index];
    BlockInfo& block = info.blocks.emplace_back();
    block.size = ours.size;
    block.requested_size = ours.requested_size;
    block.allocated = ours.state == VRAMP_BLOCK_STATE_LIVE;
    block.active = ours.state != VRAMP_BLOCK_STATE_IDLE;
    block.context_when_allocated = block.active ? History::get().context_of(ours.ptr) : nullptr;
    info.allocated_size += block.allocated ? block.size : 0;
    info.active_size += block.active ? block.size : 0;
    info.requested_size += block.active ? block.requested_size : 0;
  }
  return info;
}

inline std::vector<SegmentInfo> segments_of(DeviceIndex device) {
  std::vector<SegmentInfo> segments;
  auto add = [](void* segments, const vramp_segment* segment) noexcept {
    static_cast<std::vector<SegmentInfo>*>(segments)->push_back(segment_info(*segment));
  };
  check(vramp_visit_segments(device, add, &segments));
  return segments;
}

}  // namespace vramp
