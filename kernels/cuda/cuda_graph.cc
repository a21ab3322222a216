#include "kernels/cuda/cuda_graph.h"

namespace lockstep::cuda {
namespace {

class CudaGraph final : public Graph {
 public:
  CudaGraph(Health& health, CudaStream& main, CudaStream& side,
            cudaGraph_t captured)
      : health_(health),
        stream_(main.native()),
        host_calls_(main.TakeHostCalls()) {
    host_calls_.splice(host_calls_.end(), side.TakeHostCalls());
    // Without the flag, collectives would lose their stream's priority.
    if (health.ok() &&
        health.Update(
            cudaGraphInstantiateWithFlags(
                &graph_, captured, cudaGraphInstantiateFlagUseNodePriority),
            "Building a CUDA graph")) {
      health.Update(cudaGraphUpload(graph_, stream_), "Loading a CUDA graph");
    }
  }

  ~CudaGraph() override {
    if (graph_ == nullptr) return;
    // First, because NCCL's abort waits for the graphs that use it to go.
    cudaGraphExecDestroy(graph_);
    // A launch that failed part way may yet reach its host calls.
    cudaStreamSynchronize(stream_);
  }

  void Launch() override {
    if (health_.ok())
      health_.Update(cudaGraphLaunch(graph_, stream_), "A CUDA graph");
  }

 private:
  Health& health_;
  cudaStream_t stream_;
  CudaStream::HostCalls host_calls_;
  cudaGraphExec_t graph_ = nullptr;
};

}  // namespace

std::unique_ptr<Graph> CaptureGraph(DeviceState& state, int number,
                                    CudaStream& main, CudaStream& side,
                                    const std::function<void()>& queue_work) {
  main.Synchronize().IgnoreError();
  side.Synchronize().IgnoreError();
  CudaEvent edge(state, /*timed=*/false);
  const auto order = [&](CudaStream& earlier, CudaStream& later) {
    earlier.Record(edge);
    later.Wait(edge);
  };
  constexpr std::string_view kAction =
      "Capturing the step, which `tuning.cuda_graph: false` avoids,";
  cudaGraph_t captured = nullptr;
  // NCCL's threads go on calling CUDA, which the global mode would forbid.
  if (state.health.ok() &&
      state.health.Update(cudaStreamBeginCapture(
                              main.native(), cudaStreamCaptureModeThreadLocal),
                          kAction)) {
    state.capture = number;
    order(main, side);
    queue_work();
    order(side, main);
    state.capture = 0;
    state.health.Update(cudaStreamEndCapture(main.native(), &captured),
                        kAction);
  }
  auto graph = std::make_unique<CudaGraph>(state.health, main, side, captured);
  if (captured != nullptr) cudaGraphDestroy(captured);
  return graph;
}

}  // namespace lockstep::cuda
