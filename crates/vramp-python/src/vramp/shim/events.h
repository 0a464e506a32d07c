// The library has one observer of its events. This shares it between the parts of the shim.
#pragma once

#include "common.h"

namespace vramp {

class Events {
 public:
  enum Listener { kHistory, kPoolStats, kListenerCount };

  // Null stops the listener. With none, allocations and frees pay nothing for events.
  static void listen(Listener listener, vramp_observer observer) {
    std::lock_guard lock(mutex_);
    observers_[listener] = observer;
    vramp_set_observer(observers_[kHistory] || observers_[kPoolStats] ? dispatch : nullptr);
  }

 private:
  static void dispatch(const vramp_event* event) noexcept {
    for (vramp_observer observer : observers_) {
      try {
        if (observer != nullptr) {
          observer(event);
        }
      } catch (const std::exception& error) {
        TORCH_WARN("vramp: the memory history or statistics have lost an event: ", error.what());
      }
    }
  }

  static inline std::mutex mutex_;
  static inline std::atomic<vramp_observer> observers_[kListenerCount];
};

}  // namespace vramp
