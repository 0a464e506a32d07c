// The graph captures that are open, each announced to the library from before
// cudaStreamBeginCapture until after cudaStreamEndCapture. Meanwhile the library makes
// no driver call that would invalidate the capture, and keeps mapped what the graph may use.
//
// PyTorch makes these calls for a capture with one conditional node:
//
// - The graph begins: beginAllocateToPool, cudaStreamBeginCapture, markCaptureBegin.
// - The node's body begins: endAllocateToPool, beginAllocateToPool, cudaStreamBeginCaptureToGraph,
//   markCaptureBegin.
// - The body ends: cudaStreamEndCapture, markCaptureEnd, endAllocateToPool, beginAllocateToPool.
// - The graph ends: cudaStreamEndCapture, markCaptureEnd, endAllocateToPool.
//
// The marks exist from 2.13 and come too late to announce by. So an announcement begins with the
// pool's first route, and ends at whichever call first finds that the stream has left its capture.
// It covers the bodies too, since they lie within that time.
#pragma once

#include <algorithm>
#include <thread>

#include "common.h"

namespace vramp {

class Captures {
 public:
  // Whether any thread may be capturing.
  static bool any() {
    return count_ > 0;
  }

  // Says whether a capture into the pool is open, in which case a new route only resumes it.
  static bool has(DeviceIndex device, MempoolId_t pool) {
    return contains([&](const Capture& it) { return it.device == device && it.pool == pool; });
  }

  // The pools that open captures allocate from.
  static std::vector<MempoolId_t> pools() {
    std::lock_guard lock(state().mutex);
    std::vector<MempoolId_t> pools;
    for (const Capture& capture : state().open) {
      if (capture.pool) {
        pools.push_back(*capture.pool);
      }
    }
    return pools;
  }

  // Announces a capture into `pool` that this thread is about to begin on `stream`.
  static vramp_status begin(DeviceIndex device, std::optional<MempoolId_t> pool,
                            CUDAStream stream) {
    // PyTorch's allocator reads a graph's edges under the same setting, and with the same risk.
    vramp_set_reads_graph_edges(device, CUDAAllocatorConfig::graph_capture_record_stream_reuse());
    vramp_status status = vramp_begin_capture(device, handle_of(stream));
    if (status == VRAMP_STATUS_OK) {
      thread_local ThreadExit at_exit;
      std::lock_guard lock(state().mutex);
      state().open.push_back({device, pool, stream, std::this_thread::get_id()});
      count_++;
    }
    return status;
  }

  // Announces a capture that has begun on `stream`, unless it or an enclosing one is known.
  static void begin_unless_known(DeviceIndex device, CUDAStream stream) {
    auto covers = [&](const Capture& it) {
      return it.device == device && (it.stream == stream || it.is_own());
    };
    if (!contains(covers) && is_capturing(stream)) {
      check(begin(device, std::nullopt, stream));
    }
  }

  // Ends the announcement of the capture into `pool`, unless its stream is still being captured.
  static void end_if_over(DeviceIndex device, MempoolId_t pool) {
    end_those_over([&](const Capture& it) { return it.device == device && it.pool == pool; });
  }

  // The same for the capture that began on `stream`.
  static void end_if_over(DeviceIndex device, cudaStream_t stream) {
    end_those_over(
        [&](const Capture& it) { return it.device == device && it.stream.stream() == stream; });
  }

  // Tidies up after this thread's captures that have ended without a word from PyTorch. Only the
  // thread that began one can tell that from the moments before it begins and after it ends.
  static void end_abandoned() {
    if (C10_LIKELY(!any())) {
      return;
    }
    // An ExternalStream may have been destroyed since its capture failed, unless it is current.
    auto is_own_and_alive = [](const Capture& it) {
      return it.is_own() &&
             (is_pytorchs(it.stream) || it.stream == c10::cuda::getCurrentCUDAStream(it.device));
    };
    for (const Capture& capture : end_those_over(is_own_and_alive)) {
      // Such a PyTorch will neither end the route nor release the pool.
      if (!kEndsFailedCaptures && capture.pool &&
          vramp_pool_end(capture.device, pool_id(*capture.pool)) == VRAMP_STATUS_OK) {
        warn_unless_ok(vramp_pool_release(capture.device, pool_id(*capture.pool)));
      }
    }
  }

 private:
  struct Capture {
    DeviceIndex device;
    // None if the capture was only marked.
    std::optional<MempoolId_t> pool;
    CUDAStream stream;
    std::thread::id thread;

    bool is_own() const {
      return thread == std::this_thread::get_id();
    }
  };

  struct State {
    ForkSafeMutex<State> mutex;
    std::vector<Capture> open;
  };

  // An announcement that outlived its thread would keep memory from being reused for good.
  struct ThreadExit {
    ~ThreadExit() {
      try {
        end_abandoned();
      } catch (const std::exception&) {
        // The runtime has gone, so the process is ending.
      }
    }
  };

  static State& state() {
    static auto* state = new State;
    return *state;
  }

  template <typename Predicate>
  static bool contains(Predicate matches) {
    std::lock_guard lock(state().mutex);
    return std::any_of(state().open.begin(), state().open.end(), matches);
  }

  // Ends the announcements that match and whose streams are not being captured, and returns them.
  // Asking the driver about a stream that another thread is capturing on can crash it, so `matches`
  // must pick only captures that the calling thread takes part in.
  template <typename Predicate>
  static std::vector<Capture> end_those_over(Predicate matches) {
    std::unique_lock lock(state().mutex);
    std::vector<Capture>& open = state().open;
    auto goes_on = [&](const Capture& it) { return !matches(it) || is_capturing(it.stream); };
    auto first_over = std::partition(open.begin(), open.end(), goes_on);
    std::vector<Capture> over(first_over, open.end());
    open.erase(first_over, open.end());
    count_ = open.size();
    lock.unlock();
    for (const Capture& capture : over) {
      warn_unless_ok(unless_forked(vramp_end_capture(capture.device, capture.stream)));
    }
    return over;
  }

  static inline std::atomic<size_t> count_{0};
};

}  // namespace vramp
