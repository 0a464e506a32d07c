// The part of the pinned allocator that serves graphs and HostMemPool.
//
// All pools share the library's pinned cache, which places memory on the GPU's NUMA node. So a
// HostMemPool only has users and routes, and names its blocks in snapshots. A graph's pool keeps
// the blocks that were allocated in its captures, since any of its graphs may use them.
#pragma once

#include <map>

#include "common.h"

namespace vramp {

class HostPoolAllocator : public HostInterface {
 public:
  // Each call adds a user to the graph's pool.
  void begin_allocate_to_pool(MempoolId_t id, std::function<bool(c10::Stream)>) override {
    TORCH_CHECK(!is_host_mem_pool(id), "a graph cannot be captured into a HostMemPool");
    std::lock_guard lock(mutex_);
    graph_pools_[id].users++;
  }

  void end_allocate_to_pool(MempoolId_t) override {}

  void create_pool(MempoolId_t id) override {
    std::lock_guard lock(mutex_);
    TORCH_CHECK(id != MempoolId_t(0, 0) && users_.emplace(id, 1).second, "the id ", describe(id),
                " is taken");
  }

  bool retain_pool(MempoolId_t id) override {
    std::lock_guard lock(mutex_);
    auto found = users_.find(id);
    if (found != users_.end()) {
      found->second++;
    }
    return found != users_.end();
  }

  // It is called for both kinds of pool.
  void release_pool(MempoolId_t id) override {
    // Declared first, so that its blocks are freed with no lock held.
    GraphPool released;
    std::lock_guard lock(mutex_);
    if (auto found = users_.find(id); found != users_.end() && --found->second == 0) {
      users_.erase(found);
    }
    if (auto found = graph_pools_.find(id);
        found != graph_pools_.end() && --found->second.users == 0) {
      released = std::move(graph_pools_.extract(found).mapped());
    }
  }

  int get_pool_use_count(MempoolId_t id) override {
    std::lock_guard lock(mutex_);
    auto found = users_.find(id);
    return found == users_.end() ? 0 : found->second;
  }

  bool is_host_mem_pool(MempoolId_t id) override {
    return get_pool_use_count(id) > 0;
  }

  void begin_allocate_current_thread_to_pool(MempoolId_t id) override {
    TORCH_CHECK(retain_pool(id), "there is no HostMemPool ", describe(id));
    routes().push_back({this, id});
    innermost_ = id;
  }

  void end_allocate_current_thread_to_pool(MempoolId_t id) override {
    Routes& open = routes();
    TORCH_CHECK(!open.empty() && open.back().pool == id, "the HostMemPool ", describe(id),
                " is not the one that this thread has entered last");
    open.pop_back();
    innermost_ = open.empty() ? MempoolId_t(0, 0) : open.back().pool;
    release_pool(id);
  }

 protected:
  // The pool that this thread has entered last, or zeros.
  static MempoolId_t current_pool() {
    return innermost_;
  }

  // Keeps a block from being freed for as long as any of these graph pools has a user.
  void keep_in(const std::vector<MempoolId_t>& pools, const std::shared_ptr<void>& block) {
    std::lock_guard lock(mutex_);
    for (MempoolId_t id : pools) {
      if (auto found = graph_pools_.find(id); found != graph_pools_.end()) {
        found->second.blocks.push_back(block);
      }
    }
  }

 private:
  struct GraphPool {
    int users = 0;
    std::vector<std::shared_ptr<void>> blocks;
  };

  struct Route {
    HostPoolAllocator* allocator;
    MempoolId_t pool;
  };

  // A thread that exits inside a pool stops counting as its user.
  struct Routes : std::vector<Route> {
    ~Routes() {
      for (const Route& route : *this) {
        route.allocator->release_pool(route.pool);
      }
    }
  };

  static Routes& routes() {
    thread_local Routes routes;
    return routes;
  }

  static std::string describe(MempoolId_t id) {
    return c10::str("(", id.first, ", ", id.second, ")");
  }

  // Apart from `routes`, since other thread-local destructors may allocate after that one has run.
  static inline thread_local MempoolId_t innermost_{0, 0};
  ForkSafeMutex<HostPoolAllocator> mutex_;
  // Of each HostMemPool. Its object, each graph that keeps it and each open route count as one
  // user.
  std::map<MempoolId_t, int> users_;
  std::map<MempoolId_t, GraphPool> graph_pools_;
};

}  // namespace vramp
