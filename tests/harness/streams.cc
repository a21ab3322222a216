#include "tests/harness/streams.h"

#include <algorithm>
#include <map>
#include <memory>
#include <thread>
#include <utility>
#include <vector>

#include "tests/harness/process_state.h"

namespace lockstep::harness {
namespace {

constexpr int kLeastPriority = 0;
constexpr int kGreatestPriority = -5;

struct Capture;

struct Event {
  int device = 0;
  bool timed = true;
  bool destroyed = false;
  NodePtr record;  // The latest one outside capture.
  // Set if the latest record was captured.
  std::shared_ptr<Capture> capture;
  int captured_node = 0;
  bool external = false;
};

struct GraphNode {
  Work work;
  int64_t lane = 0;
  std::vector<int> prerequisites;  // Earlier indexes.
  std::shared_ptr<Event> records;
  std::shared_ptr<Event> awaits;
};

struct Graph {
  std::vector<GraphNode> nodes;
  int device = 0;
  NodePtr last_launch;
};

struct Capture {
  cudaStream_t origin = nullptr;
  cudaStreamCaptureMode mode = cudaStreamCaptureModeGlobal;
  std::thread::id thread;
  bool invalidated = false;
  bool ended = false;
  std::vector<GraphNode> nodes;
};

struct Stream {
  int device = 0;
  unsigned flags = 0;
  int priority = 0;
  int64_t lane = 0;
  NodePtr tail;
  std::shared_ptr<Capture> capture;
  int captured_tail = -1;
};

// Handles are numbers that are never reused, so a stale one is always noticed.
template <typename Handle, typename Object>
class HandleTable {
 public:
  Handle Add(Object object) {
    last_ += 16;
    // NOLINTNEXTLINE(performance-no-int-to-ptr)
    const auto handle = reinterpret_cast<Handle>(last_);
    objects_[handle] = std::make_shared<Object>(std::move(object));
    return handle;
  }

  cudaError_t Find(Handle handle, std::shared_ptr<Object>& object) const {
    const auto found = objects_.find(handle);
    if (found == objects_.end()) {
      return Refuse(cudaErrorInvalidResourceHandle,
                    "the handle was destroyed or never created");
    }
    object = found->second;
    return cudaSuccess;
  }

  cudaError_t Remove(Handle handle) {
    std::shared_ptr<Object> object;
    HARNESS_TRY(Find(handle, object));
    objects_.erase(handle);
    return cudaSuccess;
  }

  std::map<Handle, std::shared_ptr<Object>>& objects() { return objects_; }

 private:
  uintptr_t last_ = 0;
  std::map<Handle, std::shared_ptr<Object>> objects_;
};

struct StreamTables {
  HandleTable<cudaStream_t, Stream> streams;
  HandleTable<cudaEvent_t, Event> events;
  HandleTable<cudaGraph_t, Graph> graphs;
  HandleTable<cudaGraphExec_t, Graph> executables;
  std::vector<std::shared_ptr<Capture>> captures;  // Those under way.
  int64_t last_lane = 0;
};

StreamTables& Handles() {
  static auto* tables = new StreamTables;
  return *tables;
}

cudaError_t FindStream(cudaStream_t handle, std::shared_ptr<Stream>& stream) {
  if (handle == nullptr || handle == cudaStreamLegacy ||
      handle == cudaStreamPerThread) {
    return Refuse(cudaErrorInvalidResourceHandle,
                  "the default stream is banned, because non-blocking streams "
                  "have no order with it");
  }
  return Handles().streams.Find(handle, stream);
}

cudaError_t FindWorkingStream(cudaStream_t handle,
                              std::shared_ptr<Stream>& stream) {
  HARNESS_TRY(FindStream(handle, stream));
  const bool invalidated = stream->capture && stream->capture->invalidated;
  return invalidated ? cudaErrorStreamCaptureInvalidated : cudaSuccess;
}

cudaError_t Invalidate(Capture& capture, cudaError_t error,
                       const char* reason) {
  capture.invalidated = true;
  return Refuse(error, reason);
}

cudaError_t CheckNotCapturing(const Stream& stream) {
  if (!stream.capture) return cudaSuccess;
  return Invalidate(*stream.capture, cudaErrorStreamCaptureUnsupported,
                    "not allowed on a capturing stream");
}

void AppendCaptured(Stream& stream, GraphNode node) {
  node.lane = stream.lane;
  if (stream.captured_tail >= 0) {
    node.prerequisites.push_back(stream.captured_tail);
  }
  stream.captured_tail = std::ssize(stream.capture->nodes);
  stream.capture->nodes.push_back(std::move(node));
}

cudaError_t WaitFor(const NodePtr& node) {
  ++State().calls.host_synchronizations;
  while (node && !RunUntil(node)) PauseUnlocked();
  return State().sticky_error;
}

// The first poll of unfinished work always finds it unfinished.
cudaError_t Poll(const NodePtr& node) {
  if (!node || node->done) return cudaSuccess;
  if (!std::exchange(node->polled, true) || !RunUntil(node)) {
    return cudaErrorNotReady;
  }
  ++State().calls.polled_waits;
  return State().sticky_error;
}

// An ordinary captured record is only an edge of the graph: it never happens.
cudaError_t CheckObservable(const Event& event) {
  if (!event.capture) return cudaSuccess;
  if (!event.capture->ended) {
    return Invalidate(*event.capture, cudaErrorCapturedEvent,
                      "the event was last recorded in a capturing stream");
  }
  if (event.external) return cudaSuccess;
  return Refuse(cudaErrorInvalidValue,
                "the event was last recorded in a capture, without "
                "cudaEventRecordExternal");
}

cudaError_t FindObservableEvent(cudaEvent_t handle,
                                std::shared_ptr<Event>& event) {
  HARNESS_TRY(Handles().events.Find(handle, event));
  return CheckObservable(*event);
}

cudaError_t RecordEvent(cudaEvent_t event_handle, cudaStream_t stream_handle,
                        unsigned flags) {
  std::shared_ptr<Stream> stream;
  std::shared_ptr<Event> event;
  HARNESS_TRY(FindWorkingStream(stream_handle, stream));
  HARNESS_TRY(Handles().events.Find(event_handle, event));
  if (flags > cudaEventRecordExternal) {
    return Refuse(cudaErrorInvalidValue, "unknown flags");
  }
  if (event->device != stream->device) {
    return Refuse(cudaErrorInvalidResourceHandle,
                  "the event and the stream are on different devices");
  }
  const bool external = flags == cudaEventRecordExternal;
  if (external && !stream->capture) {
    return Refuse(cudaErrorIllegalState,
                  "cudaEventRecordExternal needs a capturing stream");
  }
  if (external) AppendCaptured(*stream, {.records = event});
  if (!stream->capture) {
    event->record = stream->tail =
        AddNode(nullptr, stream->lane, {stream->tail});
  }
  event->capture = stream->capture;
  event->captured_node = stream->captured_tail;
  event->external = external;
  return cudaSuccess;
}

cudaError_t WaitForEvent(Stream& stream, const std::shared_ptr<Event>& event,
                         unsigned flags) {
  if (flags == cudaEventWaitExternal) {
    if (!stream.capture) {
      return Refuse(cudaErrorIllegalState,
                    "cudaEventWaitExternal needs a capturing stream");
    }
    AppendCaptured(stream, {.awaits = event});
    return cudaSuccess;
  }
  if (event->capture && !event->capture->ended && !event->external) {
    if (stream.capture && stream.capture != event->capture) {
      event->capture->invalidated = true;
      return Invalidate(*stream.capture, cudaErrorStreamCaptureMerge,
                        "the event belongs to another capture");
    }
    stream.capture = event->capture;
    AppendCaptured(stream, {.prerequisites = {event->captured_node}});
    return cudaSuccess;
  }
  if (stream.capture) {
    if (!event->record && !event->capture) return cudaSuccess;
    return Invalidate(*stream.capture, cudaErrorStreamCaptureIsolation,
                      "a capturing stream may wait only for an ordinary "
                      "record in the same capture");
  }
  HARNESS_TRY(CheckObservable(*event));
  stream.tail = AddNode(nullptr, stream.lane, {stream.tail, event->record});
  return cudaSuccess;
}

bool AllLeadTo(const std::vector<GraphNode>& nodes, int last) {
  std::vector<bool> reached(nodes.size());
  reached[last] = true;
  for (int i = std::ssize(nodes) - 1; i >= 0; --i) {
    if (!reached[i]) return false;
    for (const int earlier : nodes[i].prerequisites) reached[earlier] = true;
  }
  return true;
}

cudaError_t EndCapture(cudaStream_t handle, cudaGraph_t& graph) {
  graph = nullptr;
  std::shared_ptr<Stream> stream;
  HARNESS_TRY(FindStream(handle, stream));
  const std::shared_ptr<Capture> capture = stream->capture;
  if (!capture) {
    return Refuse(cudaErrorIllegalState, "the stream is not capturing");
  }
  if (capture->origin != handle) {
    return Invalidate(*capture, cudaErrorStreamCaptureUnmatched,
                      "the capture began on another stream");
  }
  if (capture->mode != cudaStreamCaptureModeRelaxed &&
      capture->thread != std::this_thread::get_id()) {
    return Invalidate(*capture, cudaErrorStreamCaptureWrongThread,
                      "the capture began on another thread");
  }
  std::vector<GraphNode> nodes = std::exchange(capture->nodes, {});
  const bool joined = AllLeadTo(nodes, stream->captured_tail);
  capture->ended = true;
  std::erase(Handles().captures, capture);
  for (auto& [key, member] : Handles().streams.objects()) {
    if (member->capture != capture) continue;
    member->capture = nullptr;
    member->captured_tail = -1;
  }
  if (capture->invalidated) return cudaErrorStreamCaptureInvalidated;
  if (!joined) {
    return Refuse(cudaErrorStreamCaptureUnjoined,
                  "a forked stream was not joined back");
  }
  graph = Handles().graphs.Add({std::move(nodes), stream->device});
  return cudaSuccess;
}

cudaError_t LaunchGraph(Graph& graph, Stream& stream) {
  for (const GraphNode& node : graph.nodes) {
    const std::shared_ptr<Event>& event =
        node.records ? node.records : node.awaits;
    if (event && event->destroyed) {
      return Refuse(cudaErrorInvalidValue, "the graph uses a destroyed event");
    }
  }
  std::vector<NodePtr> queued;
  for (const GraphNode& node : graph.nodes) {
    std::vector<NodePtr> prerequisites;
    if (queued.empty()) prerequisites = {stream.tail, graph.last_launch};
    for (const int i : node.prerequisites) prerequisites.push_back(queued[i]);
    if (node.awaits) prerequisites.push_back(node.awaits->record);
    queued.push_back(
        AddNode(node.work ? node.work() : nullptr, node.lane, prerequisites));
    if (node.records) {
      node.records->record = queued.back();
      node.records->capture = nullptr;
    }
  }
  // Capture puts every node after the first and before the last.
  graph.last_launch = stream.tail = queued.back();
  ++State().calls.graph_launches;
  return cudaSuccess;
}

cudaError_t FindGraphAndStream(cudaGraphExec_t graph_handle,
                               cudaStream_t stream_handle,
                               std::shared_ptr<Graph>& graph,
                               std::shared_ptr<Stream>& stream) {
  HARNESS_TRY(Handles().executables.Find(graph_handle, graph));
  HARNESS_TRY(FindWorkingStream(stream_handle, stream));
  HARNESS_TRY(CheckNotCapturing(*stream));
  if (graph->device == stream->device) return cudaSuccess;
  return Refuse(cudaErrorInvalidValue, "the graph is for another device");
}

}  // namespace

Work SimpleWork(std::function<void()> action) {
  const auto shared =
      std::make_shared<std::function<void()>>(std::move(action));
  return [shared] {
    return [shared] {
      (*shared)();
      return Progress::kDone;
    };
  };
}

cudaError_t InspectStream(cudaStream_t handle, StreamFacts& facts) {
  std::shared_ptr<Stream> stream;
  HARNESS_TRY(FindWorkingStream(handle, stream));
  facts = {.device = stream->device, .capturing = stream->capture != nullptr};
  return cudaSuccess;
}

cudaError_t Submit(cudaStream_t handle, Work work) {
  std::shared_ptr<Stream> stream;
  HARNESS_TRY(FindWorkingStream(handle, stream));
  if (stream->capture) {
    AppendCaptured(*stream, {.work = std::move(work)});
  } else {
    stream->tail = AddNode(work(), stream->lane, {stream->tail});
  }
  return cudaSuccess;
}

cudaError_t RefuseInCapture(cudaStream_t handle, const char* reason) {
  std::shared_ptr<Stream> stream;
  HARNESS_TRY(FindStream(handle, stream));
  return Invalidate(*stream->capture, cudaErrorStreamCaptureUnsupported,
                    reason);
}

cudaError_t CheckUnsafeCall() {
  const cudaStreamCaptureMode mode = this_thread.capture_mode;
  if (mode == cudaStreamCaptureModeRelaxed) return cudaSuccess;
  for (const std::shared_ptr<Capture>& capture : Handles().captures) {
    const bool forbids = capture->thread == std::this_thread::get_id()
                             ? capture->mode != cudaStreamCaptureModeRelaxed
                             : capture->mode == cudaStreamCaptureModeGlobal &&
                                   mode == cudaStreamCaptureModeGlobal;
    if (forbids) {
      return Invalidate(*capture, cudaErrorStreamCaptureUnsupported,
                        "not allowed while a stream is capturing");
    }
  }
  return cudaSuccess;
}

cudaError_t SynchronizeStream(cudaStream_t handle) {
  std::shared_ptr<Stream> stream;
  HARNESS_TRY(FindStream(handle, stream));
  HARNESS_TRY(CheckNotCapturing(*stream));
  HARNESS_TRY(CheckUnsafeCall());
  return WaitFor(NodePtr(stream->tail));
}

cudaError_t SynchronizeEverything() {
  return WaitFor(AddNodeAfterEverything());
}

void DropStreamsAndGraphs() {
  StreamTables& tables = Handles();
  // An external record and its capture own each other.
  for (const auto& capture : tables.captures) capture->nodes.clear();
  tables.captures.clear();
  tables.streams.objects().clear();
  tables.events.objects().clear();
  tables.graphs.objects().clear();
  tables.executables.objects().clear();
  tables.last_lane = 0;
}

// Parameters are named as NVIDIA's headers name them.
// NOLINTBEGIN(readability-identifier-naming)
extern "C" {

cudaError_t cudaDeviceGetStreamPriorityRange(int* leastPriority,
                                             int* greatestPriority) {
  return RuntimeCall([&] {
    if (leastPriority != nullptr) *leastPriority = kLeastPriority;
    if (greatestPriority != nullptr) *greatestPriority = kGreatestPriority;
    return cudaSuccess;
  });
}

cudaError_t cudaStreamCreateWithPriority(cudaStream_t* pStream, unsigned flags,
                                         int priority) {
  return RuntimeCall([&] {
    if (pStream == nullptr || flags > cudaStreamNonBlocking) {
      return Refuse(cudaErrorInvalidValue, "a null result or unknown flags");
    }
    *pStream = Handles().streams.Add(
        {.device = this_thread.device,
         .flags = flags,
         .priority = std::clamp(priority, kGreatestPriority, kLeastPriority),
         .lane = ++Handles().last_lane});
    return cudaSuccess;
  });
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t* pStream, unsigned flags) {
  return cudaStreamCreateWithPriority(pStream, flags, 0);
}

cudaError_t cudaStreamCreate(cudaStream_t* pStream) {
  return cudaStreamCreateWithPriority(pStream, cudaStreamDefault, 0);
}

cudaError_t cudaStreamGetPriority(cudaStream_t hStream, int* priority) {
  return RuntimeCall([&] {
    std::shared_ptr<Stream> found;
    HARNESS_TRY(FindStream(hStream, found));
    *priority = found->priority;
    return cudaSuccess;
  });
}

cudaError_t cudaStreamGetFlags(cudaStream_t hStream, unsigned* flags) {
  return RuntimeCall([&] {
    std::shared_ptr<Stream> found;
    HARNESS_TRY(FindStream(hStream, found));
    *flags = found->flags;
    return cudaSuccess;
  });
}

cudaError_t cudaStreamDestroy(cudaStream_t stream) {
  return RuntimeCall([&] {
    std::shared_ptr<Stream> found;
    HARNESS_TRY(FindStream(stream, found));
    HARNESS_TRY(CheckNotCapturing(*found));
    return Handles().streams.Remove(stream);
  });
}

cudaError_t cudaStreamQuery(cudaStream_t stream) {
  return RuntimeCall([&] {
    std::shared_ptr<Stream> found;
    HARNESS_TRY(FindStream(stream, found));
    HARNESS_TRY(CheckNotCapturing(*found));
    HARNESS_TRY(CheckUnsafeCall());
    return Poll(found->tail);
  });
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  return RuntimeCall([&] { return SynchronizeStream(stream); });
}

cudaError_t cudaDeviceSynchronize() {
  return RuntimeCall([&] {
    if (Handles().captures.empty()) return SynchronizeEverything();
    return Invalidate(*Handles().captures[0], cudaErrorStreamCaptureUnsupported,
                      "not allowed while a stream is capturing");
  });
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event,
                                unsigned flags) {
  return RuntimeCall([&] {
    std::shared_ptr<Stream> waiter;
    std::shared_ptr<Event> awaited;
    HARNESS_TRY(FindWorkingStream(stream, waiter));
    HARNESS_TRY(Handles().events.Find(event, awaited));
    if (flags > cudaEventWaitExternal) {
      return Refuse(cudaErrorInvalidValue, "unknown flags");
    }
    return WaitForEvent(*waiter, awaited, flags);
  });
}

cudaError_t cudaLaunchHostFunc(cudaStream_t stream, cudaHostFn_t fn,
                               void* userData) {
  return RuntimeCall([&] {
    if (fn == nullptr) return Refuse(cudaErrorInvalidValue, "no function");
    return Submit(stream, SimpleWork([fn, userData] {
                    this_thread.in_host_function = true;
                    fn(userData);
                    this_thread.in_host_function = false;
                  }));
  });
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned flags) {
  return RuntimeCall([&] {
    constexpr unsigned kKnown = cudaEventBlockingSync | cudaEventDisableTiming;
    if (event == nullptr || (flags & ~kKnown) != 0) {
      return Refuse(cudaErrorInvalidValue, "a null result or unknown flags");
    }
    *event =
        Handles().events.Add({.device = this_thread.device,
                              .timed = (flags & cudaEventDisableTiming) == 0});
    return cudaSuccess;
  });
}

cudaError_t cudaEventCreate(cudaEvent_t* event) {
  return cudaEventCreateWithFlags(event, cudaEventDefault);
}

cudaError_t cudaEventDestroy(cudaEvent_t event) {
  return RuntimeCall([&] {
    std::shared_ptr<Event> found;
    HARNESS_TRY(Handles().events.Find(event, found));
    found->destroyed = true;
    return Handles().events.Remove(event);
  });
}

cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream,
                                     unsigned flags) {
  return RuntimeCall([&] { return RecordEvent(event, stream, flags); });
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  return RuntimeCall([&] { return RecordEvent(event, stream, 0); });
}

cudaError_t cudaEventQuery(cudaEvent_t event) {
  return RuntimeCall([&] {
    std::shared_ptr<Event> found;
    HARNESS_TRY(FindObservableEvent(event, found));
    HARNESS_TRY(CheckUnsafeCall());
    return Poll(found->record);
  });
}

cudaError_t cudaEventSynchronize(cudaEvent_t event) {
  return RuntimeCall([&] {
    std::shared_ptr<Event> found;
    HARNESS_TRY(FindObservableEvent(event, found));
    HARNESS_TRY(CheckUnsafeCall());
    return WaitFor(NodePtr(found->record));
  });
}

cudaError_t cudaEventElapsedTime(float* ms, cudaEvent_t start,
                                 cudaEvent_t end) {
  return RuntimeCall([&] {
    std::shared_ptr<Event> first;
    std::shared_ptr<Event> last;
    HARNESS_TRY(FindObservableEvent(start, first));
    HARNESS_TRY(FindObservableEvent(end, last));
    if (!first->timed || !last->timed || !first->record || !last->record ||
        first->device != last->device) {
      return Refuse(cudaErrorInvalidResourceHandle,
                    "both events must be timed, recorded and on one device");
    }
    HARNESS_TRY(Poll(first->record));
    HARNESS_TRY(Poll(last->record));
    *ms = 1e-3F * static_cast<float>(last->record->finish_time -
                                     first->record->finish_time);
    return cudaSuccess;
  });
}

cudaError_t cudaStreamBeginCapture(cudaStream_t stream,
                                   cudaStreamCaptureMode mode) {
  return RuntimeCall([&] {
    std::shared_ptr<Stream> origin;
    HARNESS_TRY(FindStream(stream, origin));
    if (origin->capture) {
      return Refuse(cudaErrorIllegalState, "the stream is already capturing");
    }
    origin->capture = std::make_shared<Capture>(
        Capture{stream, mode, std::this_thread::get_id()});
    Handles().captures.push_back(origin->capture);
    AppendCaptured(*origin, {});
    return cudaSuccess;
  });
}

cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t* pGraph) {
  return RuntimeCall([&] { return EndCapture(stream, *pGraph); });
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream,
                                  cudaStreamCaptureStatus* pCaptureStatus) {
  return RuntimeCall([&] {
    std::shared_ptr<Stream> found;
    HARNESS_TRY(FindStream(stream, found));
    *pCaptureStatus = !found->capture ? cudaStreamCaptureStatusNone
                      : found->capture->invalidated
                          ? cudaStreamCaptureStatusInvalidated
                          : cudaStreamCaptureStatusActive;
    return cudaSuccess;
  });
}

cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode* mode) {
  std::swap(*mode, this_thread.capture_mode);
  return cudaSuccess;
}

cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t* pGraphExec,
                                          cudaGraph_t graph,
                                          unsigned long long flags) {
  return RuntimeCall([&] {
    constexpr uint64_t kKnown = cudaGraphInstantiateFlagAutoFreeOnLaunch |
                                cudaGraphInstantiateFlagUseNodePriority;
    if (pGraphExec == nullptr || (flags & ~kKnown) != 0) {
      return Refuse(cudaErrorInvalidValue, "a null result or unknown flags");
    }
    std::shared_ptr<Graph> found;
    HARNESS_TRY(Handles().graphs.Find(graph, found));
    *pGraphExec = Handles().executables.Add(*found);
    return cudaSuccess;
  });
}

cudaError_t cudaGraphInstantiate(cudaGraphExec_t* pGraphExec, cudaGraph_t graph,
                                 unsigned long long flags) {
  return cudaGraphInstantiateWithFlags(pGraphExec, graph, flags);
}

cudaError_t cudaGraphUpload(cudaGraphExec_t graphExec, cudaStream_t stream) {
  return RuntimeCall([&] {
    std::shared_ptr<Graph> graph;
    std::shared_ptr<Stream> found;
    HARNESS_TRY(FindGraphAndStream(graphExec, stream, graph, found));
    graph->last_launch = found->tail =
        AddNode(nullptr, found->lane, {found->tail, graph->last_launch});
    return cudaSuccess;
  });
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t graphExec, cudaStream_t stream) {
  return RuntimeCall([&] {
    std::shared_ptr<Graph> graph;
    std::shared_ptr<Stream> found;
    HARNESS_TRY(FindGraphAndStream(graphExec, stream, graph, found));
    return LaunchGraph(*graph, *found);
  });
}

cudaError_t cudaGraphDestroy(cudaGraph_t graph) {
  return RuntimeCall([&] { return Handles().graphs.Remove(graph); });
}

cudaError_t cudaGraphExecDestroy(cudaGraphExec_t graphExec) {
  return RuntimeCall([&] { return Handles().executables.Remove(graphExec); });
}

}  // extern "C"
// NOLINTEND(readability-identifier-naming)

}  // namespace lockstep::harness
