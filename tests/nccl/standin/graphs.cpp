// Stream capture and CUDA graphs. A graph is the list of what was launched on the capturing
// streams, in the host's order, and a replay launches all of it again on one stream.

#include <algorithm>
#include <atomic>
#include <list>
#include <memory>
#include <thread>
#include <utility>

#include "runtime.h"

// A copy shares what the nodes and user objects hold, which so lives until the last copy is gone.
struct CUgraph_st {
  std::vector<fakegpu::Node> nodes;
  std::vector<std::shared_ptr<void>> user_objects;
};

struct CUgraphExec_st {
  std::shared_ptr<const CUgraph_st> graph;
};

struct CUuserObject_st {
  void* data;
  cudaHostFn_t destroy;
  std::atomic<unsigned> references;
};

namespace fakegpu {
namespace {

struct Capture {
  unsigned long long id;
  cudaStreamCaptureMode mode;
  std::thread::id thread;
  Stream* origin;
  std::unique_ptr<CUgraph_st> graph;
  // For each stream in the capture, how many nodes of each stream its next one comes after.
  std::map<Stream*, std::map<Stream*, size_t>> streams;
  bool invalidated = false;
};

std::mutex mutex;
auto& captures = *new std::list<Capture>;  // Never destroyed: streams outlast the exit.
thread_local cudaStreamCaptureMode thread_mode = cudaStreamCaptureModeGlobal;

Capture* capture_of(Stream& stream) {
  for (Capture& capture : captures)
    if (capture.streams.count(&stream)) return &capture;
  return nullptr;
}

template <class Forbids>
cudaError_t invalidate(Forbids forbids) {
  std::lock_guard lock(mutex);
  cudaError_t error = cudaSuccess;
  for (Capture& capture : captures)
    if (forbids(capture)) capture.invalidated = true, error = cudaErrorStreamCaptureUnsupported;
  return error;
}

bool is_joined(Capture& capture) {
  for (auto& [stream, after] : capture.streams)
    if (capture.streams[capture.origin][stream] < after[stream]) return false;
  return true;
}

}  // namespace

bool Stream::capturing() {
  std::lock_guard lock(mutex);
  return capture_of(*this);
}

bool capture_node(Stream& stream, const Node& node) {
  std::lock_guard lock(mutex);
  Capture* capture = capture_of(stream);
  if (!capture) return false;
  if (capture->invalidated) status(cudaErrorStreamCaptureInvalidated);
  capture->graph->nodes.push_back(node);
  ++capture->streams[&stream][&stream];
  return true;
}

std::optional<CapturePoint> capture_point(Stream& stream) {
  std::lock_guard lock(mutex);
  Capture* capture = capture_of(stream);
  if (!capture) return std::nullopt;
  return CapturePoint{capture->id, capture->streams[&stream]};
}

cudaError_t join_capture(Stream& stream, const CapturePoint& point) {
  std::lock_guard lock(mutex);
  auto capture = std::ranges::find(captures, point.id, &Capture::id);
  if (capture == captures.end()) return cudaSuccess;
  if (Capture* other = capture_of(stream); other && other != &*capture)
    return other->invalidated = capture->invalidated = true, cudaErrorStreamCaptureMerge;
  auto& after = capture->streams[&stream];
  for (auto [source, count] : point.after) after[source] = std::max(after[source], count);
  return capture->invalidated ? cudaErrorStreamCaptureInvalidated : cudaSuccess;
}

cudaError_t unsafe_call() {
  if (thread_mode == cudaStreamCaptureModeRelaxed) return cudaSuccess;
  return invalidate([](const Capture& capture) {
    if (capture.thread == std::this_thread::get_id())
      return capture.mode != cudaStreamCaptureModeRelaxed;
    return capture.mode == cudaStreamCaptureModeGlobal && thread_mode == capture.mode;
  });
}

cudaError_t observe_stream(Stream& stream) {
  cudaError_t error = invalidate([&](Capture& capture) { return capture.streams.count(&stream); });
  return error ? error : unsafe_call();
}

cudaError_t observe_device(int device) {
  auto on_device = [&](Capture& capture) { return capture.origin->device == device; };
  cudaError_t error = invalidate(on_device);
  return error ? error : unsafe_call();
}

cudaError_t observe_point(const CapturePoint& point) {
  invalidate([&](const Capture& capture) { return capture.id == point.id; });
  return cudaErrorCapturedEvent;
}

}  // namespace fakegpu

using namespace fakegpu;

extern "C" {

// Capture.

cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode* mode) {
  if (!mode || unsigned(*mode) > cudaStreamCaptureModeRelaxed) return status(cudaErrorInvalidValue);
  std::swap(*mode, thread_mode);
  return cudaSuccess;
}

cudaError_t cudaStreamBeginCapture(cudaStream_t handle, cudaStreamCaptureMode mode) {
  TRY(need_context());
  if (!handle || handle == cudaStreamLegacy) return status(cudaErrorStreamCaptureUnsupported);
  Stream& stream = stream_of(handle);
  std::lock_guard lock(mutex);
  if (capture_of(stream)) return status(cudaErrorIllegalState);
  static unsigned long long last_id = 0;
  captures.push_back(
      {++last_id, mode, std::this_thread::get_id(), &stream, std::make_unique<CUgraph_st>()});
  captures.back().streams[&stream] = {};
  return status();
}

cudaError_t cudaStreamEndCapture(cudaStream_t handle, cudaGraph_t* graph) {
  *graph = nullptr;
  Stream& stream = stream_of(handle);
  std::unique_lock lock(mutex);
  Capture* found = capture_of(stream);
  if (!found) return status(cudaErrorIllegalState);
  if (found->origin != &stream) return status(cudaErrorStreamCaptureUnmatched);
  if (found->mode != cudaStreamCaptureModeRelaxed && found->thread != std::this_thread::get_id())
    return status(cudaErrorStreamCaptureWrongThread);
  Capture capture = std::move(*found);
  captures.remove_if([&](const Capture& other) { return &other == found; });
  lock.unlock();
  if (capture.invalidated) return status(cudaErrorStreamCaptureInvalidated);
  if (!is_joined(capture)) return status(cudaErrorStreamCaptureUnjoined);
  *graph = capture.graph.release();
  return status();
}

// It tells of no dependencies, since a node has no handle.
cudaError_t cudaStreamGetCaptureInfo(cudaStream_t handle, cudaStreamCaptureStatus* state,
                                     unsigned long long* id, cudaGraph_t* graph,
                                     const cudaGraphNode_t** nodes, const cudaGraphEdgeData** edges,
                                     size_t* count) {
  Stream& stream = stream_of(handle);
  std::lock_guard lock(mutex);
  *state = cudaStreamCaptureStatusNone;
  if (Capture* capture = capture_of(stream)) {
    *state = capture->invalidated ? cudaStreamCaptureStatusInvalidated
                                  : cudaStreamCaptureStatusActive;
    if (id) *id = capture->id;
    if (graph) *graph = capture->graph.get();
    if (nodes) *nodes = nullptr;
    if (edges) *edges = nullptr;
    if (count) *count = 0;
  }
  return status();
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus* state) {
  return cudaStreamGetCaptureInfo(stream, state);
}

cudaError_t cudaStreamUpdateCaptureDependencies(cudaStream_t stream, cudaGraphNode_t*,
                                                const cudaGraphEdgeData*, size_t, unsigned) {
  return status(stream_of(stream).capturing() ? cudaSuccess : cudaErrorIllegalState);
}

// Graphs.

cudaError_t cudaGraphGetNodes(cudaGraph_t graph, cudaGraphNode_t* nodes, size_t* count) {
  if (nodes) return status(cudaErrorNotSupported);
  *count = graph->nodes.size();
  return status();
}

cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t* exec, cudaGraph_t graph,
                                          unsigned long long) {
  *exec = new CUgraphExec_st{std::make_shared<CUgraph_st>(*graph)};
  return status();
}

cudaError_t cudaGraphInstantiate(cudaGraphExec_t* exec, cudaGraph_t graph,
                                 unsigned long long flags) {
  return cudaGraphInstantiateWithFlags(exec, graph, flags);
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t exec, cudaStream_t handle) {
  TRY(need_context());
  Stream& stream = stream_of(handle);
  for (const Node& node : exec->graph->nodes) stream.launch(node);
  stream.push([graph = exec->graph] {});  // It lives until this replay has ended.
  return status();
}

cudaError_t cudaGraphDestroy(cudaGraph_t graph) { return delete graph, status(); }
cudaError_t cudaGraphExecDestroy(cudaGraphExec_t exec) { return delete exec, status(); }

// User objects.

cudaError_t cudaUserObjectCreate(cudaUserObject_t* object, void* data, cudaHostFn_t destroy,
                                 unsigned references, unsigned) {
  *object = new CUuserObject_st{data, destroy, references};
  return status();
}

cudaError_t cudaUserObjectRelease(cudaUserObject_t object, unsigned count) {
  if ((object->references -= count) == 0)
    spawn("fakegpu-release", [object] { object->destroy(object->data), delete object; });
  return cudaSuccess;
}

cudaError_t cudaGraphRetainUserObject(cudaGraph_t graph, cudaUserObject_t object, unsigned count,
                                      unsigned flags) {
  if (!(flags & cudaGraphUserObjectMove)) object->references += count;
  std::lock_guard lock(mutex);
  graph->user_objects.push_back(on_release([=] { cudaUserObjectRelease(object, count); }));
  return cudaSuccess;
}

}  // extern "C"
