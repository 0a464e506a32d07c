// The history of allocations. It is kept here because its frames are PyTorch's own objects.
#pragma once

#include <pthread.h>

#include <chrono>
#include <deque>
#include <mutex>
#include <unordered_map>

#include "common.h"

namespace vramp {

using c10::CachingDeviceAllocator::AnnotationEntry;
using Context = std::shared_ptr<c10::GatheredContext>;

// Gathering a context takes the GIL, so it never happens under the mutex.
class History {
 public:
  static History& get() {
    static auto* history = new History;
    return *history;
  }

  static inline thread_local std::vector<std::string> compile_contexts;
  static inline thread_local std::string user_metadata;

  bool is_enabled() const {
    return is_enabled_;
  }

  void configure(bool enabled, CreateContextFn recorder, size_t max_entries, RecordContext when,
                 bool clear, const std::vector<std::string>& skipped) {
    TORCH_CHECK(when == RecordContext::NEVER || recorder,
                "stacks cannot be kept without a recorder");
    unsigned skipped_actions = 0;
    for (const auto& action : skipped) {
      skipped_actions |= 1u << c10::CachingDeviceAllocator::parseTraceEntryAction(action);
    }
    std::lock_guard lock(mutex_);
    is_enabled_ = enabled;
    recorder_ = recorder;
    when_ = enabled ? when : RecordContext::NEVER;
    max_entries_ = std::max<size_t>(max_entries, 1);
    skipped_actions_ = skipped_actions;
    if (!enabled || clear) {
      traces_.clear();
      annotations_.clear();
    }
    if (!enabled) {
      contexts_.clear();
    }
    vramp_set_observer(enabled || !trackers_.empty() ? observe : nullptr);
  }

  void attach(AllocatorTraceTracker tracker) {
    std::lock_guard lock(mutex_);
    trackers_.push_back(std::move(tracker));
    vramp_set_observer(observe);
  }

  void annotate(DeviceIndex device,
                const std::vector<std::pair<std::string, std::string>>& fields) {
    AnnotationEntry entry(device, 0);
    entry.time_.t_ = now();
    for (const auto& [name, value] : fields) {
      entry.recordUserMetadata(name, value);
    }
    std::lock_guard lock(mutex_);
    push(annotations_, std::move(entry));
  }

  // Records what the library has no event for.
  void note(TraceEntry::Action action, DeviceIndex device, size_t address, size_t size,
            cudaStream_t stream) {
    Context context = gather(RecordContext::ALLOC);
    std::lock_guard lock(mutex_);
    add(TraceEntry(action, device, address, size, stream, {0, 0}, 0, std::move(context)));
  }

  Context context_of(void* ptr) {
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
  History() {
    // A forked worker may free tensors, and must not find the mutex held by a thread that it lacks.
    pthread_atfork([] { get().mutex_.lock(); }, [] { get().mutex_.unlock(); },
                   [] { get().mutex_.unlock(); });
  }

  static time_t now() {
    using namespace std::chrono;
    return duration_cast<microseconds>(system_clock::now().time_since_epoch()).count();
  }

  static void observe(const vramp_event* event) noexcept {
    try {
      get().record(*event);
    } catch (const std::exception& error) {
      TORCH_WARN("vramp: an entry of the memory history is lost: ", error.what());
    }
  }

  Context gather(RecordContext least) {
    CreateContextFn recorder = recorder_;
    return when_ >= least && recorder ? recorder() : nullptr;
  }

  void record(const vramp_event& event) {
    Context gathered;
    if (event.action == VRAMP_ACTION_ALLOCATED) {
      gathered = gather(RecordContext::STATE);
    } else if (event.action == VRAMP_ACTION_FREED) {
      gathered = gather(RecordContext::ALL);
    }
    std::lock_guard lock(mutex_);
    auto add_entry = [&](TraceEntry::Action action, Context context) {
      auto address = reinterpret_cast<size_t>(event.ptr);
      add(TraceEntry(action, event.device, address, event.size, event.stream,
                     mempool_id(event.pool), 0,
                     when_ >= RecordContext::ALLOC ? std::move(context) : nullptr));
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
        return add_entry(TraceEntry::SEGMENT_MAP, nullptr);
      case VRAMP_ACTION_RELEASED:
        return add_entry(TraceEntry::SEGMENT_UNMAP, nullptr);
    }
  }

  void add(TraceEntry entry) {
    entry.time_.t_ = now();
    entry.compile_context_ = compile_contexts.empty() ? "N/A" : compile_contexts.back();
    entry.user_metadata_ = user_metadata;
    for (const auto& tracker : trackers_) {
      tracker(entry);
    }
    if (!(skipped_actions_ >> entry.action_ & 1)) {
      push(traces_[entry.device_], std::move(entry));
    }
  }

  template <typename Entry>
  void push(std::deque<Entry>& ring, Entry&& entry) {
    if (is_enabled_) {
      ring.push_back(std::move(entry));
    }
    while (ring.size() > max_entries_) {
      ring.pop_front();
    }
  }

  std::mutex mutex_;
  std::atomic<bool> is_enabled_{false};
  std::atomic<CreateContextFn> recorder_{nullptr};
  std::atomic<RecordContext> when_{RecordContext::NEVER};
  size_t max_entries_ = 1;
  unsigned skipped_actions_ = 0;
  std::unordered_map<DeviceIndex, std::deque<TraceEntry>> traces_;
  std::deque<AnnotationEntry> annotations_;
  std::unordered_map<void*, Context> contexts_;
  std::vector<AllocatorTraceTracker> trackers_;
};

}  // namespace vramp
