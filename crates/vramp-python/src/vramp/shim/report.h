// The library's statistics and segments in PyTorch's types.
#pragma once

#include "history.h"
#include "pool_stats.h"

namespace vramp {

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
