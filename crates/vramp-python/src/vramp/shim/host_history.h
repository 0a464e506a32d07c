// The live blocks of pinned memory and their history, for snapshots.
//
// The library does not list its pinned ranges, so each block is shown as a segment of its own that
// lasts from its allocation to its free.
#pragma once

#include <map>

#include "recording.h"

namespace vramp {

class HostHistory {
 public:
  static HostHistory& get() {
    static auto* history = new HostHistory;
    return *history;
  }

  bool is_enabled() const {
    return recording_.is_enabled();
  }

  void configure(bool enabled, CreateContextFn recorder, size_t max_entries, RecordContext when,
                 bool clear) {
    std::lock_guard lock(mutex_);
    recording_.configure(enabled, recorder, max_entries, when);
    if (clear) {
      trace_.clear();
    }
  }

  void add(void* ptr, size_t size, MempoolId_t pool) {
    HostSegmentInfo block;
    block.address = reinterpret_cast<size_t>(ptr);
    block.size = size;
    set_requested_size(block, size);
    block.allocated = block.active = true;
    block.owner_private_pool_id = pool;
    block.context_when_allocated = recording_.gather(RecordContext::STATE);
    std::lock_guard lock(mutex_);
    for (auto action : {TraceEntry::SEGMENT_ALLOC, TraceEntry::ALLOC}) {
      trace(action, block, block.context_when_allocated);
    }
    blocks_.insert_or_assign(ptr, std::move(block));
  }

  // Call it before the free, after which another thread may be given the same address.
  void remove(void* ptr) {
    Context context = recording_.gather(RecordContext::ALL);
    std::lock_guard lock(mutex_);
    if (auto found = blocks_.extract(ptr)) {
      const HostSegmentInfo& block = found.mapped();
      for (auto action :
           {TraceEntry::FREE_REQUESTED, TraceEntry::FREE_COMPLETED, TraceEntry::SEGMENT_FREE}) {
        trace(action, block, context ? context : block.context_when_allocated);
      }
    }
  }

  std::vector<HostSegmentInfo> segments() {
    std::lock_guard lock(mutex_);
    std::vector<HostSegmentInfo> segments;
    for (const auto& [ptr, block] : blocks_) {
      segments.push_back(block);
    }
    return segments;
  }

  std::vector<TraceEntry> entries() {
    std::lock_guard lock(mutex_);
    return {trace_.begin(), trace_.end()};
  }

 private:
  static constexpr DeviceIndex kHost = -1;

  void trace(TraceEntry::Action action, const HostSegmentInfo& block, const Context& context) {
    if (recording_.is_enabled()) {
      recording_.push(trace_,
                      TraceEntry(action, kHost, block.address, block.size, nullptr,
                                 block.owner_private_pool_id, 0, recording_.for_entry(context)));
    }
  }

  Recording recording_;
  ForkSafeMutex<HostHistory> mutex_;
  std::map<void*, HostSegmentInfo> blocks_;
  std::deque<TraceEntry> trace_;
};

}  // namespace vramp
