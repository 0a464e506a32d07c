// The part of the allocator that serves graphs and MemPool.
#pragma once

#include <algorithm>

#include "common.h"

namespace vramp {

using Filter = std::function<bool(cudaStream_t)>;

inline void delete_block(void* ptr);

class PoolAllocator : public CUDAAllocator {
 public:
  // Whether any thread may be capturing.
  static inline std::atomic<int> captures{0};

  void beginAllocateToPool(DeviceIndex device, MempoolId_t id, Filter filter) override {
    end_abandoned_captures();
    CUDAStream stream = c10::cuda::getCurrentCUDAStream(device);
    // A graph's filter accepts nothing before its capture has begun. Any other accepts this stream.
    bool is_capture = !filter(stream.stream());
    cudaStream_t handle = handle_of(stream);
    check(vramp_pool_retain(device, pool_id(id)));
    vramp_status status = is_capture ? vramp_pool_begin_capture(device, pool_id(id), handle)
                                     : begin_filter(device, id, std::move(filter));
    if (status != VRAMP_STATUS_OK) {
      vramp_pool_release(device, pool_id(id));
    } else if (is_capture) {
      own_captures_.push_back({device, id, handle});
      captures++;
    }
    check(status);
  }

  void endAllocateToPool(DeviceIndex device, MempoolId_t id) override {
    auto is_it = [&](const Capture& capture) {
      return capture.device == device && capture.id == id;
    };
    auto found = std::find_if(own_captures_.begin(), own_captures_.end(), is_it);
    if (found != own_captures_.end()) {
      own_captures_.erase(found);
      captures--;
    }
    check(vramp_pool_end(device, pool_id(id)));
  }

  void releasePool(DeviceIndex device, MempoolId_t id) override {
    warn_unless_ok(unless_forked(vramp_pool_release(device, pool_id(id))));
  }

  void createOrIncrefPool(DeviceIndex device, MempoolId_t id,
                          std::shared_ptr<CUDAAllocator> allocator) override {
    TORCH_CHECK_NOT_IMPLEMENTED(!allocator,
                                "vramp does not support a MemPool with an allocator of its own");
    check(vramp_pool_retain(device, pool_id(id)));
  }

  int getPoolUseCount(DeviceIndex device, MempoolId_t id) override {
    // A MemPool's destructor insists on being the last user.
    uint64_t users = 1;
    check(unless_forked(vramp_pool_get_users(device, pool_id(id), &users)));
    return static_cast<int>(users);
  }

  void setUseOnOOM(DeviceIndex device, MempoolId_t id, bool use_on_oom) override {
    check(unless_forked(vramp_pool_set_lending(device, pool_id(id), use_on_oom)));
  }

  void setNoSplit(DeviceIndex device, MempoolId_t id) override {
    // The constructor that has just made the pool is about to fail.
    releasePool(device, id);
    TORCH_CHECK_NOT_IMPLEMENTED(
        false, "vramp does not support MemPool(no_split=True): it has no segments to split");
  }

  bool checkPoolLiveAllocations(DeviceIndex device, MempoolId_t id,
                                const std::unordered_set<void*>& expected) override {
    std::vector<void*> live = blocks_in(device, id);
    auto is_expected = [&](void* ptr) { return expected.count(ptr) > 0; };
    return live.size() == expected.size() && std::all_of(live.begin(), live.end(), is_expected);
  }

  std::shared_ptr<AllocatorState> getCheckpointState(DeviceIndex device, MempoolId_t id) override {
    auto state = std::make_shared<Checkpoint>();
    state->id = id;
    check(vramp_layout_save(device, pool_id(id), &state->layout));
    return state;
  }

  // PyTorch expects to hear that every block was freed, and every saved one allocated anew.
  CheckpointDelta setCheckpointPoolState(DeviceIndex device,
                                         std::shared_ptr<AllocatorState> state) override {
    auto checkpoint = std::dynamic_pointer_cast<Checkpoint>(state);
    TORCH_CHECK(checkpoint, "the checkpoint was made by another allocator");
    CheckpointDelta delta;
    delta.ptrs_freed = blocks_in(device, checkpoint->id);
    check(vramp_layout_restore(checkpoint->layout));
    for (void* ptr : blocks_in(device, checkpoint->id)) {
      delta.dataptrs_allocd.emplace_back(ptr, ptr, delete_block, c10::Device(c10::kCUDA, device));
    }
    return delta;
  }

 protected:
  static vramp_status unless_forked(vramp_status status) {
    return status == VRAMP_STATUS_FORKED ? VRAMP_STATUS_OK : status;
  }

  // When a capture fails, PyTorch neither ends its routing nor releases its pool. Only the thread
  // that began it can tell that from the moments before a capture begins and after it ends.
  static void end_abandoned_captures() {
    for (size_t index = captures > 0 ? own_captures_.size() : 0; index-- > 0;) {
      Capture capture = own_captures_[index];
      if (!is_capturing(capture.stream)) {
        own_captures_.erase(own_captures_.begin() + index);
        captures--;
        if (vramp_pool_end(capture.device, pool_id(capture.id)) == VRAMP_STATUS_OK) {
          warn_unless_ok(vramp_pool_release(capture.device, pool_id(capture.id)));
        }
      }
    }
  }

 private:
  struct Capture {
    DeviceIndex device;
    MempoolId_t id;
    cudaStream_t stream;
  };

  // A route that outlived its thread would keep other threads' memory from being reused for good.
  struct OwnCaptures : std::vector<Capture> {
    ~OwnCaptures() {
      try {
        end_abandoned_captures();
      } catch (const std::exception&) {
        // The runtime has gone, so the process is ending.
      }
    }
  };

  struct Checkpoint : AllocatorState {
    ~Checkpoint() override {
      vramp_layout_destroy(layout);
    }
    MempoolId_t id;
    vramp_layout* layout = nullptr;
  };

  static vramp_status begin_filter(DeviceIndex device, MempoolId_t id, Filter filter) {
    auto accepts = [](void* filter, cudaStream_t stream) noexcept {
      return (*static_cast<Filter*>(filter))(stream);
    };
    auto destroy = [](void* filter) noexcept { delete static_cast<Filter*>(filter); };
    return vramp_pool_begin_filter(device, pool_id(id), accepts, new Filter(std::move(filter)),
                                   destroy);
  }

  static std::vector<void*> blocks_in(DeviceIndex device, MempoolId_t id) {
    std::vector<void*> blocks;
    auto add = [](void* blocks, void* ptr, size_t) noexcept {
      static_cast<std::vector<void*>*>(blocks)->push_back(ptr);
    };
    check(vramp_pool_visit_blocks(device, pool_id(id), add, &blocks));
    return blocks;
  }

  static inline thread_local OwnCaptures own_captures_;
};

}  // namespace vramp
