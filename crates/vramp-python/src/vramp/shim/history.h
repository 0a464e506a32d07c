// The history of allocations. It is kept here because its frames are PyTorch's own objects.
#pragma once

#include <unordered_map>

#include "events.h"
#include "recording.h"

namespace vramp {

class History {
 public:
  static History& get() {
    static auto* history = new History;
    return *history;
  }

  static inline thread_local std::vector<std::string> compile_contexts;
  static inline thread_local std::string user_metadata;

  // While it lives, the thread's entries for pages and segments get the stack of where it was made,
  // if the level of detail is at least `least`. They come under a lock, where none can be gathered.
  class StackScope {
   public:
    explicit StackScope(RecordContext least) : is_active_(get().is_enabled()) {
      if (C10_UNLIKELY(is_active_)) {
        outer_ = std::exchange(stack_, get().recording_.gather(least));
      }
    }

    ~StackScope() {
      if (C10_UNLIKELY(is_active_)) {
        stack_ = std::move(outer_);
      }
    }

   private:
    bool is_active_;
    Context outer_;
  };

  bool is_enabled() const {
    return recording_.is_enabled();
  }

  void configure(bool enabled, CreateContextFn recorder, size_t max_entries, RecordContext when,
                 bool clear, unsigned skipped_actions) {
    std::lock_guard lock(mutex_);
    recording_.configure(enabled, recorder, max_entries, when);
    skipped_actions_ = skipped_actions;
    if (!enabled || clear) {
      traces_.clear();
      annotations_.clear();
    }
    if (!enabled) {
      contexts_.clear();
    }
    Events::listen(Events::kHistory, enabled || !trackers_.empty() ? observe : nullptr);
  }

  void attach(AllocatorTraceTracker tracker) {
    std::lock_guard lock(mutex_);
    trackers_.push_back(std::move(tracker));
    Events::listen(Events::kHistory, observe);
  }

  void annotate(DeviceIndex device,
                const std::vector<std::pair<std::string, std::string>>& fields) {
    AnnotationEntry entry(device, 0);
    for (const auto& [name, value] : fields) {
      entry.recordUserMetadata(name, value);
    }
    std::lock_guard lock(mutex_);
    recording_.push(annotations_, std::move(entry));
  }

  // Attaches text to a live block, as an entry of its own.
  void annotate(const vramp_block& block, const std::string& text) {
    Context context = recording_.gather(RecordContext::ALLOC);
    std::lock_guard lock(mutex_);
    add(TraceEntry(kAnnotateAction, block.device, reinterpret_cast<size_t>(block.ptr), block.size,
                   block.stream, mempool_id(block.pool), 0, std::move(context)),
        text);
  }

  // Records what the library has no event for.
  void note(TraceEntry::Action action, DeviceIndex device, size_t address, size_t size,
            cudaStream_t stream) {
    Context context = recording_.gather(RecordContext::ALLOC);
    std::lock_guard lock(mutex_);
    add(TraceEntry(action, device, address, size, stream, {0, 0}, 0, std::move(context)));
  }

  Context context_of(const void* ptr) {
    std::lock_guard lock(mutex_);
    auto found = contexts_.find(ptr);
    return found == contexts_.end() ? nullptr : found->second;
  }

  void copy_into(SnapshotInfo& snapshot) {
    std::lock_guard lock(mutex_);
    for (const auto& [device, entries] : traces_) {
      if (static_cast<size_t>(device) < snapshot.device_traces.size()) {
        snapshot.device_traces[device].assign(entries.begin(), entries.end());
      }
    }
    snapshot.external_annotations.assign(annotations_.begin(), annotations_.end());
  }

 private:
  static void observe(const vramp_event* event) {
    get().record(*event);
  }

  void record(const vramp_event& event) {
    Context gathered;
    if (event.action == VRAMP_ACTION_ALLOCATED) {
      gathered = stack_ ? stack_ : recording_.gather(RecordContext::STATE);
    } else if (event.action == VRAMP_ACTION_FREED) {
      gathered = recording_.gather(RecordContext::ALL);
    }
    std::lock_guard lock(mutex_);
    auto add_entry = [&](TraceEntry::Action action, Context context) {
      auto address = reinterpret_cast<size_t>(event.ptr);
      add(TraceEntry(action, event.device, address, event.size, event.stream,
                     mempool_id(event.pool), 0, recording_.for_entry(std::move(context))));
    };
    switch (event.action) {
      case VRAMP_ACTION_ALLOCATED:
      case VRAMP_ACTION_FREED: {
        Context& latest = contexts_[event.ptr];
        latest = gathered ? gathered : latest;
        return add_entry(
            event.action == VRAMP_ACTION_FREED ? TraceEntry::FREE_REQUESTED : TraceEntry::ALLOC,
            latest);
      }
      case VRAMP_ACTION_RECYCLED: {
        auto latest = contexts_.extract(event.ptr);
        return add_entry(TraceEntry::FREE_COMPLETED, latest ? latest.mapped() : nullptr);
      }
      case VRAMP_ACTION_RESERVED:
        return add_entry(event.is_page ? TraceEntry::SEGMENT_MAP : TraceEntry::SEGMENT_ALLOC,
                         stack_);
      // NCCL's tracker deregisters a segment, which must still be there.
      case VRAMP_ACTION_RELEASING:
        return add_entry(event.is_page ? TraceEntry::SEGMENT_UNMAP : TraceEntry::SEGMENT_FREE,
                         stack_);
      case VRAMP_ACTION_RELEASED:
        return;
    }
  }

  void add(TraceEntry entry, const std::string& metadata = user_metadata) {
    entry.time_.t_ = microseconds_now();
    entry.compile_context_ = compile_contexts.empty() ? "N/A" : compile_contexts.back();
    entry.user_metadata_ = metadata;
    for (const auto& tracker : trackers_) {
      tracker(entry);
    }
    if (!(skipped_actions_ >> entry.action_ & 1)) {
      recording_.push(traces_[entry.device_], std::move(entry));
    }
  }

  static inline thread_local Context stack_;
  Recording recording_;
  ForkSafeMutex<History> mutex_;
  unsigned skipped_actions_ = 0;
  std::unordered_map<DeviceIndex, std::deque<TraceEntry>> traces_;
  std::deque<AnnotationEntry> annotations_;
  std::unordered_map<const void*, Context> contexts_;
  std::vector<AllocatorTraceTracker> trackers_;
};

}  // namespace vramp
