// What the histories of device memory and of pinned memory share.
#pragma once

#include <chrono>
#include <deque>

#include "common.h"

namespace vramp {

inline time_t microseconds_now() {
  using namespace std::chrono;
  return duration_cast<microseconds>(system_clock::now().time_since_epoch()).count();
}

// The settings of `_record_memory_history`: whether to record, how much, and with which stacks.
class Recording {
 public:
  void configure(bool enabled, CreateContextFn recorder, size_t max_entries, RecordContext when) {
    TORCH_CHECK(!enabled || when == RecordContext::NEVER || recorder,
                "stacks cannot be kept without a recorder");
    recorder_ = recorder;
    when_ = enabled ? when : RecordContext::NEVER;
    max_entries_ = std::max<size_t>(max_entries, 1);
    is_enabled_ = enabled;
  }

  bool is_enabled() const {
    return is_enabled_;
  }

  // The caller's stack, if the level of detail is at least `least`. Gathering it takes the GIL, so
  // no mutex may be held.
  Context gather(RecordContext least) const {
    CreateContextFn recorder = recorder_;
    return when_ >= least && recorder ? recorder() : nullptr;
  }

  // At the lowest level of detail, live blocks have stacks and the history's entries have none.
  Context for_entry(Context context) const {
    return when_ >= RecordContext::ALLOC ? std::move(context) : nullptr;
  }

  // Appends an entry while recording is on, and drops the oldest beyond the limit.
  template <typename Entry>
  void push(std::deque<Entry>& ring, Entry entry) const {
    if (is_enabled_) {
      entry.time_.t_ = microseconds_now();
      ring.push_back(std::move(entry));
      while (ring.size() > max_entries_) {
        ring.pop_front();
      }
    }
  }

 private:
  std::atomic<bool> is_enabled_{false};
  std::atomic<CreateContextFn> recorder_{nullptr};
  std::atomic<RecordContext> when_{RecordContext::NEVER};
  std::atomic<size_t> max_entries_{1};
};

}  // namespace vramp
