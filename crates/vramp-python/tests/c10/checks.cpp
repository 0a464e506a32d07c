// Drives the shim's device allocator with no more of PyTorch than libc10 and libc10_cuda. Those are
// small, so a release of PyTorch can meet a real driver on a host that cannot hold all of it.
//
// Usage: c10-checks [NAME...]    (default: all)

#include <cstring>
#include <iostream>
#include <set>

#include "graph.h"

// libc10_cuda exports this for libtorch_cuda, and no header declares it.
namespace c10::cuda::_internal {
void setHasPrimaryContext(bool (*has_primary_context)(DeviceIndex));
}

namespace {

using vramp::TraceEntry;

template <typename Error, typename Call>
bool throws(Call call) {
  try {
    call();
  } catch (const Error&) {
    return true;
  }
  return false;
}

void blocks_keep_their_bytes() {
  EXPECT(c10::GetAllocator(c10::kCUDA) == shim && vramp::get()->name() == "vramp");
  const size_t sizes[] = {1, 513, kMiB + 1, 5 * kMiB + 3, 70 * kMiB};
  std::vector<DataPtr> blocks;
  for (size_t size : sizes) {
    blocks.push_back(filled(size, size % 251));
  }
  for (size_t index = 0; index < blocks.size(); index++) {
    EXPECT(reinterpret_cast<uintptr_t>(blocks[index].get()) % 512 == 0);
    EXPECT(holds(blocks[index], sizes[index], sizes[index] % 251));
  }
}

void emptying_the_cache_returns_only_idle_memory() {
  DataPtr kept = filled(kSize, 1);
  filled(200 * kMiB, 2);
  size_t before = reserved();
  empty_cache();
  EXPECT(reserved() <= before - 128 * kMiB && allocated() == kSize && holds(kept, kSize, 1));
}

void a_recorded_block_waits_for_the_other_stream() {
  DataPtr source = filled(kSize, 1), target = filled(kSize, 0);
  CUDAStream side = getStreamFromPool();
  synchronize();
  {
    CUDAStreamGuard guard(side);
    stall();
    copy(target, source);
  }
  shim->recordStream(source, side);
  void* address = source.get();
  source.clear();
  DataPtr next = filled(kSize, 2);
  side.synchronize();
  EXPECT(next.get() != address && holds(target, kSize, 1));
}

void copy_data_follows_the_stream_that_this_release_expects() {
  // On the default stream, the copy would overtake the fill.
  CUDAStreamGuard guard(vramp::kCopiesOnCurrentStream ? getStreamFromPool()
                                                      : c10::cuda::getDefaultCUDAStream());
  DataPtr source = filled(kSize, 1);
  synchronize();
  stall();
  fill(source, kSize, 2);
  EXPECT(holds(shim->clone(source.get(), kSize), kSize, 2));
  auto origin = shim->allocation_stream_info(source.get());
  EXPECT(origin && !origin->private_pool);
  EXPECT(CUDAStream(origin->stream).stream() == getCurrentCUDAStream().stream());
}

void a_graph_keeps_its_scratch() {
  CUDAStreamGuard guard(getStreamFromPool());
  DataPtr source = filled(kSize, 1), output;
  EXPECT(!shim->isCaptureContext(0));
  Graph graph([&](Graph&) {
    EXPECT(shim->isCaptureContext(0));
    output = copy_of(copy_of(source));
    disturb();
  });
  EXPECT(!shim->isCaptureContext(0) && is_all_of(graph.pool(), output));
  empty_cache();
  DataPtr bystander = filled(kSize, 9);
  fill(source, kSize, 2);
  graph.replay();
  EXPECT(holds(output, kSize, 2) && holds(bystander, kSize, 9));
}

void a_failed_capture_leaves_nothing() {
  CUDAStreamGuard guard(getStreamFromPool());
  MempoolId_t pool = new_pool_id();
  auto record = [](Graph&) {
    filled(kSize, 1);
    getCurrentCUDAStream().synchronize();
  };
  EXPECT(throws<c10::Error>([&] { Graph graph(record, pool); }));
  EXPECT(!vramp::Captures::any() && shim->getPoolUseCount(0, pool) == 0);
  EXPECT(holds(filled(kSize, 2), kSize, 2));
}

void a_capture_that_is_only_marked_is_protected() {
  CUDAStreamGuard guard(getStreamFromPool());
  DataPtr target = filled(kSize, 0);
  C10_CUDA_CHECK(cudaStreamBeginCapture(getCurrentCUDAStream(), cudaStreamCaptureModeGlobal));
  shim->markCaptureBegin(0);
  bool was_announced = shim->isCaptureContext(0);
  fill(target, kSize, 1);
  disturb();
  cudaGraph_t graph;
  C10_CUDA_CHECK(cudaStreamEndCapture(getCurrentCUDAStream(), &graph));
  shim->markCaptureEnd(0);
  C10_CUDA_CHECK(cudaGraphDestroy(graph));
  EXPECT(was_announced && !vramp::Captures::any());
}

void a_capture_goes_on_through_conditional_nodes() {
  CUDAStreamGuard guard(getStreamFromPool());
  DataPtr source = filled(kSize, 1), spared = filled(kSize, 7), inner, after;
  // The simulator runs every body.
  bool can_skip = simulated<void()>("simulated_hazards") == nullptr;
  Graph graph([&](Graph& graph) {
    DataPtr before = copy_of(source);
    graph.add_if(true, [&] {
      EXPECT(shim->isCaptureContext(0));
      inner = copy_of(copy_of(before));
      disturb();
    });
    disturb();
    graph.add_if(false, [&] { copy(spared, filled(kSize, can_skip ? 0 : 7)); });
    EXPECT(shim->isCaptureContext(0));
    after = copy_of(inner);
    disturb();
  });
  EXPECT(!vramp::Captures::any() && is_all_of(graph.pool(), inner, after));
  empty_cache();
  fill(source, kSize, 2);
  graph.replay();
  EXPECT(holds(after, kSize, 2) && holds(spared, kSize, 7));
}

// These are the calls that the shim's pinned allocator makes, which itself needs libtorch_cpu.
void a_conditional_body_keeps_its_pinned_memory() {
  CUDAStreamGuard guard(getStreamFromPool());
  auto pinned = [](uint8_t value) {
    void* ptr = vramp_host_malloc(kMiB, 0);
    TORCH_CHECK(ptr != nullptr, vramp_last_error());
    return DataPtr(
        std::memset(ptr, value, kMiB), ptr, [](void* ptr) { vramp_host_free(ptr); }, c10::kCPU);
  };
  DataPtr target = filled(kMiB, 0);
  Graph graph([&](Graph& graph) {
    graph.add_if(true, [&] {
      DataPtr source = pinned(5);
      cudaStream_t stream = getCurrentCUDAStream();
      vramp::check(vramp_host_record_stream(source.get(), 0, stream));
      C10_CUDA_CHECK(
          cudaMemcpyAsync(target.get(), source.get(), kMiB, cudaMemcpyHostToDevice, stream));
    });
  });
  synchronize();
  empty_cache();
  DataPtr others[] = {pinned(0), pinned(0), pinned(0)};
  graph.replay();
  EXPECT(holds(target, kMiB, 5));
}

// From 2.12, resetting one graph frees the cuBLAS workspace that other graphs still use.
void a_freed_workspace_of_a_warm_up_is_given_to_no_other_stream() {
  std::optional<CUDAStreamGuard> guard(getStreamFromPool());
  DataPtr workspace = shim->allocate(32 * kMiB);
  Graph graph([&](Graph&) { fill(workspace, 32 * kMiB, 1); });
  guard.reset();
  workspace.clear();
  std::vector<DataPtr> bystanders;
  for (int index = 0; index < 4; index++) {
    bystanders.push_back(filled(32 * kMiB, 9));
    synchronize();
  }
  graph.replay();
  for (const DataPtr& bystander : bystanders) {
    EXPECT(holds(bystander, 32 * kMiB, 9));
  }
}

void a_freed_workspace_in_a_deleted_graphs_pool_stays_mapped() {
  CUDAStreamGuard guard(getStreamFromPool());
  DataPtr workspace, output;
  std::optional<Graph> first(std::in_place, [&](Graph&) { workspace = filled(32 * kMiB, 1); });
  Graph second([&](Graph&) {
    fill(workspace, 32 * kMiB, 2);
    output = copy_of(workspace);
  });
  workspace.clear();
  first.reset();
  synchronize();
  DataPtr misses[] = {shim->allocate(256 * kMiB), shim->allocate(256 * kMiB)};
  second.replay();
  EXPECT(holds(output, kSize, 2));
}

void a_pool_keeps_its_memory_until_it_is_released() {
  MempoolId_t pool = new_pool_id();
  auto in_pool = [&] {
    shim->beginAllocateToPool(0, pool, [](cudaStream_t) { return true; });
    DataPtr block = filled(kSize, 3);
    EXPECT(shim->getPoolUseCount(0, pool) == 2 && !vramp::Captures::any());
    shim->endAllocateToPool(0, pool);
    shim->releasePool(0, pool);
    return block;
  };
  shim->createOrIncrefPool(0, pool, nullptr);
  void* address = in_pool().get();
  empty_cache();
  DataPtr outside = filled(kSize, 4), again = in_pool();
  EXPECT(again.get() == address && holds(again, kSize, 3) && holds(outside, kSize, 4));
  again.clear();
  size_t before = reserved();
  shim->releasePool(0, pool);
  shim->emptyCache(pool);
  EXPECT(reserved() <= before - kSize && shim->take_snapshot(pool, false).segments.empty());
}

void running_out_tells_the_right_observers() {
  static std::vector<size_t> refused, rejected;
  shim->attachOutOfMemoryObserver(
      [](int64_t, size_t size, size_t, size_t) { refused.push_back(size); });
  shim->attachOomRejectionObserver([](int64_t, size_t size, size_t, size_t total) {
    rejected.insert(rejected.end(), {size, total});
    throw std::runtime_error("this must not replace the out-of-memory error");
  });
  size_t total = shim->getMemoryInfo(0).second;
  shim->setMemoryFraction(double(reserved() + 256 * kMiB) / total, 0);
  DataPtr held = filled(200 * kMiB, 1);
  EXPECT(throws<c10::OutOfMemoryError>([] { shim->allocate(100 * kMiB); }));
  EXPECT(refused == std::vector{100 * kMiB} && rejected.empty());
  if (vramp::CUDAAllocatorConfig::getKeys().count("throw_on_cudamalloc_oom") > 0) {
    c10::CachingAllocator::setAllocatorSettings("throw_on_cudamalloc_oom:True");
    EXPECT(throws<c10::OutOfMemoryError>([] { shim->allocate(101 * kMiB); }));
    c10::CachingAllocator::setAllocatorSettings("throw_on_cudamalloc_oom:False");
    EXPECT(refused.size() == 1 && rejected == std::vector({101 * kMiB, total}));
  }
  EXPECT(shim->getDeviceStats(0).num_ooms == 1);
  held.clear();
  EXPECT(holds(filled(250 * kMiB, 2), kSize, 2));
}

void a_snapshot_has_the_blocks_and_their_history() {
  auto recorder = [] { return std::make_shared<c10::GatheredContext>(); };
  shim->record_history(true, recorder, 100, vramp::RecordContext::ALL, true, 0);
  DataPtr kept = shim->allocate(700);
  shim->annotateMemory(kept.get(), "kept");
  shim->allocate(kSize);
  vramp::SnapshotInfo snapshot = shim->take_snapshot({0, 0}, true);
  vramp::Context context = shim->getContextForPointer(kept.get());
  shim->record_history(false, nullptr, 0, vramp::RecordContext::NEVER, true, 0);

  size_t total = 0, matches = 0;
  for (const auto& segment : snapshot.segments) {
    total += segment.total_size;
    for (const auto& block : segment.blocks) {
      matches += block.requested_size == 700 && block.context_when_allocated == context;
    }
  }
  EXPECT(context && total == reserved() && matches == 1);
  std::vector<TraceEntry::Action> actions;
  for (const TraceEntry& entry : snapshot.device_traces[0]) {
    if (entry.action_ != TraceEntry::SEGMENT_MAP) {
      actions.push_back(entry.action_);
    }
  }
  EXPECT(actions == std::vector({TraceEntry::ALLOC, vramp::kAnnotateAction, TraceEntry::ALLOC,
                                 TraceEntry::FREE_REQUESTED, TraceEntry::FREE_COMPLETED}));
}

// NCCL's tracker registers each segment that it hears of, and deregisters it.
void a_tracker_hears_of_plain_segments_while_they_are_there() {
  static std::vector<TraceEntry::Action> heard;
  shim->attachAllocatorTraceTracker([](const TraceEntry& entry) {
    cudaIpcMemHandle_t handle;
    if ((entry.action_ == TraceEntry::SEGMENT_ALLOC || entry.action_ == TraceEntry::SEGMENT_FREE) &&
        cudaIpcGetMemHandle(&handle, reinterpret_cast<void*>(entry.addr_)) == cudaSuccess) {
      heard.push_back(entry.action_);
    }
  });
  c10::CachingAllocator::setAllocatorSettings("expandable_segments:False");
  DataPtr plain = filled(kSize, 1);
  c10::CachingAllocator::setAllocatorSettings("expandable_segments:True");
  plain.clear();
  empty_cache();
  EXPECT(heard == std::vector({TraceEntry::SEGMENT_ALLOC, TraceEntry::SEGMENT_FREE}));
}

void pytorchs_own_allocator_opens_pages_of_one_size() {
  DataPtr block = filled(40 * kMiB, 6);
  synchronize();
  vramp::ShareableHandle shared = shim->shareIpcHandle(block.get());
  // The simulator lacks the driver's calls that PyTorch's allocator would make.
  bool is_simulated = simulated<uint64_t()>("simulated_hazards") != nullptr;
  std::shared_ptr<void> opened = (is_simulated ? shim : replaced)->getIpcDevPtr(shared.handle);
  DataPtr view(static_cast<char*>(opened.get()) + shared.offset, block.device());
  EXPECT(shared.handle[1] == 'e' && holds(view, 40 * kMiB, 6));
}

#define NAMED(check) {#check, check}

const std::pair<std::string, void (*)()> kChecks[] = {
    NAMED(blocks_keep_their_bytes),
    NAMED(emptying_the_cache_returns_only_idle_memory),
    NAMED(a_recorded_block_waits_for_the_other_stream),
    NAMED(copy_data_follows_the_stream_that_this_release_expects),
    NAMED(a_pool_keeps_its_memory_until_it_is_released),
    NAMED(running_out_tells_the_right_observers),
    NAMED(a_snapshot_has_the_blocks_and_their_history),
    NAMED(a_graph_keeps_its_scratch),
    NAMED(a_failed_capture_leaves_nothing),
    NAMED(a_capture_that_is_only_marked_is_protected),
    NAMED(a_capture_goes_on_through_conditional_nodes),
    NAMED(a_conditional_body_keeps_its_pinned_memory),
    NAMED(a_freed_workspace_of_a_warm_up_is_given_to_no_other_stream),
    NAMED(a_freed_workspace_in_a_deleted_graphs_pool_stays_mapped),
    NAMED(pytorchs_own_allocator_opens_pages_of_one_size),
    NAMED(a_tracker_hears_of_plain_segments_while_they_are_there),
};

// A check must also leave no memory reserved, and cause no hazard on the simulator.
bool passes(const std::string& name, void (*check)()) {
  try {
    uint64_t earlier_hazards = hazards();
    shim->setMemoryFraction(1, 0);
    check();
    synchronize();
    empty_cache();
    EXPECT(allocated() == 0 && reserved() == 0 && hazards() == earlier_hazards);
    std::cout << "passed   " << name << std::endl;
    return true;
  } catch (const c10::Error& error) {
    std::cout << "FAILED   " << name << ": " << error.what_without_backtrace() << std::endl;
    return false;
  }
}

}  // namespace

int main(int count, char** arguments) {
  std::set<std::string> chosen(arguments + 1, arguments + count), unknown = chosen;
  for (const auto& [name, check] : kChecks) {
    unknown.erase(name);
  }
  if (!unknown.empty()) {
    std::cerr << "there is no check " << *unknown.begin() << std::endl;
    return 2;
  }
  if (c10::cuda::device_count() == 0) {
    std::cerr << "there is no GPU" << std::endl;
    return 2;
  }
  C10_CUDA_CHECK(cudaSetDevice(0));
  c10::cuda::_internal::setHasPrimaryContext([](c10::DeviceIndex device) { return device == 0; });
  replaced = vramp::get();
  shim = new vramp::DeviceAllocator(replaced);
  shim->activate();
  shim->init(c10::cuda::device_count());
  std::cout << "c10 of PyTorch " << TORCH_VERSION << std::endl;
  bool all_pass = true;
  for (const auto& [name, check] : kChecks) {
    all_pass &= (!chosen.empty() && chosen.count(name) == 0) || passes(name, check);
  }
  return all_pass ? 0 : 1;
}
