// A graph that calls CUDA and the allocator in the order that PyTorch 2.16's CUDAGraph does. That
// class itself is in libtorch_cuda.
#pragma once

#include "rig.h"

class Graph {
 public:
  // Captures the work that `record` queues on the current stream.
  template <typename Record>
  explicit Graph(Record record, MempoolId_t pool = new_pool_id()) : pool_(pool) {
    cudaStream_t stream = getCurrentCUDAStream();
    route_to(&id_);
    C10_CUDA_CHECK(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal));
    id_ = capture_on(stream).id;
    shim->markCaptureBegin(0);
    std::exception_ptr failure;
    try {
      record(*this);
    } catch (...) {
      failure = std::current_exception();
    }
    cudaGraph_t graph = nullptr;
    cudaError_t ended = cudaStreamEndCapture(stream, &graph);
    shim->markCaptureEnd(0);
    shim->endAllocateToPool(0, pool_);
    if (failure || ended != cudaSuccess) {
      (void)cudaGetLastError();
      shim->releasePool(0, pool_);
      failure ? std::rethrow_exception(failure) : C10_THROW_ERROR(Error, "the capture has failed");
    }
    C10_CUDA_CHECK(cudaGraphInstantiateWithFlags(&executable_, graph, 0));
    C10_CUDA_CHECK(cudaGraphDestroy(graph));
  }

  Graph(const Graph&) = delete;

  ~Graph() {
    shim->releasePool(0, pool_);
    C10_CUDA_CHECK_WARN(cudaGraphExecDestroy(executable_));
  }

  MempoolId_t pool() const {
    return pool_;
  }

  void replay() {
    C10_CUDA_CHECK(cudaGraphLaunch(executable_, getCurrentCUDAStream()));
  }

  // Adds a conditional node, and captures its body on a stream that is made for it. The condition
  // is the handle's default value, since only a kernel could set another.
  template <typename Record>
  void add_if(bool condition, Record record) {
    cudaGraph_t body = add_conditional_node(getCurrentCUDAStream(), condition);
    cudaStream_t stream;
    C10_CUDA_CHECK(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
    c10::CaptureId_t body_id = 0;
    shim->endAllocateToPool(0, pool_);
    resume_at(&body_id);
    C10_CUDA_CHECK(cudaStreamBeginCaptureToGraph(stream, body, nullptr, nullptr, 0,
                                                 cudaStreamCaptureModeGlobal));
    body_id = capture_on(stream).id;
    shim->markCaptureBegin(0);
    {
      CUDAStreamGuard guard(c10::cuda::getStreamFromExternal(stream, 0));
      record();
      C10_CUDA_CHECK(cudaStreamEndCapture(stream, nullptr));
      shim->markCaptureEnd(0);
      shim->endAllocateToPool(0, pool_);
    }
    C10_CUDA_CHECK(cudaStreamDestroy(stream));
    resume_at(&id_);
  }

 private:
  struct Capture {
    cudaStreamCaptureStatus status = cudaStreamCaptureStatusNone;
    c10::CaptureId_t id = 0;
    cudaGraph_t graph = nullptr;
    const cudaGraphNode_t* last_nodes = nullptr;
    const cudaGraphEdgeData* edges = nullptr;
    size_t count = 0;
  };

  // CUDA 13 gave the plain names to the calls that take edge data.
#if CUDART_VERSION >= 13000
  static constexpr auto get_capture_info = cudaStreamGetCaptureInfo;
  static constexpr auto add_node = cudaGraphAddNode;
  static constexpr auto update_dependencies = cudaStreamUpdateCaptureDependencies;
#else
  static constexpr auto get_capture_info = cudaStreamGetCaptureInfo_v3;
  static constexpr auto add_node = cudaGraphAddNode_v2;
  static constexpr auto update_dependencies = cudaStreamUpdateCaptureDependencies_v2;
#endif

  static Capture capture_on(cudaStream_t stream) {
    Capture it;
    C10_CUDA_CHECK(get_capture_info(stream, &it.status, &it.id, &it.graph, &it.last_nodes,
                                    &it.edges, &it.count));
    return it;
  }

  // Returns the graph of its body.
  static cudaGraph_t add_conditional_node(cudaStream_t stream, bool condition) {
    cudaGraphNodeParams node_params{};
    node_params.type = cudaGraphNodeTypeConditional;
    cudaConditionalNodeParams& params = node_params.conditional;
    params.type = cudaGraphCondTypeIf;
    params.size = 1;
    C10_CUDA_CHECK(cudaGraphConditionalHandleCreate(&params.handle, capture_on(stream).graph,
                                                    condition, cudaGraphCondAssignDefault));
    Capture it = capture_on(stream);
    cudaGraphNode_t node = nullptr;
    C10_CUDA_CHECK(add_node(&node, it.graph, it.last_nodes, it.edges, it.count, &node_params));
    C10_CUDA_CHECK(
        update_dependencies(stream, &node, nullptr, 1, cudaStreamSetCaptureDependencies));
    return params.phGraph_out[0];
  }

  // The id is read at each allocation, since it is known only once its capture has begun.
  void route_to(const c10::CaptureId_t* id) {
    shim->beginAllocateToPool(0, pool_, [id](cudaStream_t stream) {
      Capture capture = capture_on(stream);
      return capture.status == cudaStreamCaptureStatusActive && capture.id == *id;
    });
  }

  // Each route takes a reference to the pool, and the graph needs only its first.
  void resume_at(const c10::CaptureId_t* id) {
    route_to(id);
    shim->releasePool(0, pool_);
  }

  MempoolId_t pool_;
  c10::CaptureId_t id_ = 0;
  cudaGraphExec_t executable_ = nullptr;
};
