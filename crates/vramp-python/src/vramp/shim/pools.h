// The part of the allocator that serves graphs and MemPool.
#pragma once

#include <algorithm>

#include "captures.h"
#include "own_allocator.h"
#include "pool_stats.h"

namespace vramp {

using Filter = std::function<bool(cudaStream_t)>;

inline void delete_block(void* ptr);

class PoolAllocator : public DeviceInterface {
 public:
  void beginAllocateToPool(DeviceIndex device, MempoolId_t id, Filter filter) override {
    Captures::end_abandoned();
    cudaStream_t stream = handle_of(c10::cuda::getCurrentCUDAStream(device));
    // A graph's filter accepts nothing before its capture has begun, and a MemPool's accepts the
    // current stream. The default stream cannot be captured.
    bool begins_capture = stream != nullptr && !Captures::has(device, id) && !filter(stream);
    retain_pool(device, id, /*own_allocator=*/nullptr);
    vramp_status status = begin_route(device, id, std::move(filter));
    if (status == VRAMP_STATUS_OK && begins_capture) {
      status = Captures::begin(device, id, c10::cuda::getCurrentCUDAStream(device));
      if (status != VRAMP_STATUS_OK) {
        vramp_pool_end(device, pool_id(id));
      }
    }
    if (status != VRAMP_STATUS_OK) {
      vramp_pool_release(device, pool_id(id));
    }
    check(status);
  }

  void endAllocateToPool(DeviceIndex device, MempoolId_t id) override {
    Captures::end_if_over(device, id);
    check(unless_forked(vramp_pool_end(device, pool_id(id))));
  }

  // By now a CUDAGraph's capture is announced. Other code may capture with no route of that kind.
  void markCaptureBegin(DeviceIndex device) override {
    Captures::begin_unless_known(device, c10::cuda::getCurrentCUDAStream(device));
  }

  void markCaptureEnd(DeviceIndex device) override {
    Captures::end_if_over(device, c10::cuda::getCurrentCUDAStream(device).stream());
    Captures::end_abandoned();
  }

  bool isCaptureContext(DeviceIndex device) override {
    if (!Captures::any()) {
      return false;
    }
    // The default stream's handle means that of the current device.
    c10::cuda::CUDAGuard guard(device);
    return is_capturing(c10::cuda::getCurrentCUDAStream(device));
  }

  void releasePool(DeviceIndex device, MempoolId_t id) override {
    warn_unless_ok(unless_forked(vramp_pool_release(device, pool_id(id))));
  }

  int getPoolUseCount(DeviceIndex device, MempoolId_t id) override {
    // A MemPool's destructor insists on being the last user.
    uint64_t users = 1;
    check(unless_forked(vramp_pool_get_users(device, pool_id(id), &users)));
    return static_cast<int>(users);
  }

  void setNoSplit(DeviceIndex device, MempoolId_t id) override {
    check(vramp_pool_set_unsplit(device, pool_id(id)));
  }

  // The pages are made as all others are, whatever size and type they had when they were saved.
  void restoreExpandableSegment(DeviceIndex device, cudaStream_t stream, MempoolId_t id,
                                bool is_small, size_t address, size_t reserve_size, size_t,
                                Expandable_Segments_Handle_Type,
                                const std::vector<std::pair<size_t, size_t>>& mapped) override {
    auto* start = reinterpret_cast<char*>(address);
    std::vector<vramp_range> parts;
    for (auto [offset, size] : mapped) {
      parts.push_back({start + offset, size});
    }
    // It is the current stream, and must be known as allocations on it will know it.
    handle_of(c10::cuda::getCurrentCUDAStream(device));
    check(vramp_map_at(device, pool_id(id), stream, {start, reserve_size}, parts.data(),
                       parts.size(), is_small));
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
  void retain_pool(DeviceIndex device, MempoolId_t id,
                   std::shared_ptr<CUDAAllocator> own_allocator) override {
    PoolStats::start();
    check(vramp_pool_retain(device, pool_id(id)));
    if (own_allocator != nullptr) {
      vramp_status status = OwnAllocator::attach(device, id, std::move(own_allocator));
      if (status != VRAMP_STATUS_OK) {
        vramp_pool_release(device, pool_id(id));
      }
      check(status);
    }
  }

  void set_lending(DeviceIndex device, MempoolId_t id, bool lends) override {
    check(unless_forked(vramp_pool_set_lending(device, pool_id(id), lends)));
  }

 private:
  struct Checkpoint : AllocatorState {
    ~Checkpoint() override {
      vramp_layout_destroy(layout);
    }
    MempoolId_t id;
    vramp_layout* layout = nullptr;
  };

  // Captures are routed by PyTorch's filter too, which asks the driver only about the stream that
  // is allocating.
  static vramp_status begin_route(DeviceIndex device, MempoolId_t id, Filter filter) {
    auto accepts = [](void* filter, cudaStream_t stream) noexcept {
      try {
        return (*static_cast<Filter*>(filter))(stream);
      } catch (const std::exception&) {
        // A graph's filter throws if the driver cannot say which capture the stream is in.
        return false;
      }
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
};

}  // namespace vramp
