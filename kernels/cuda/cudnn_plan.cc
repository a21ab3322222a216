#include "kernels/cuda/cudnn_plan.h"

#include <cudnn_frontend.h>
#include <dlfcn.h>

#include <cmath>

// The frontend looks up cuDNN's functions here, so a worker starts without it.
void* cudnn_frontend::cudnn_dlhandle = nullptr;

namespace lockstep::cuda {
namespace {

namespace fe = cudnn_frontend;
using Node = std::shared_ptr<fe::graph::Tensor_attributes>;

// Places in OperandsOf, counted from 1, which serve as the graph's ids.
enum Operand : uint8_t {
  kQ = 1,
  kK,
  kV,
  kOut,
  kLogSumExp,
  kDOut,
  kDQ,
  kDK,
  kDV
};

absl::Status FromFrontend(fe::error_t error) {
  if (error.is_good()) return absl::OkStatus();
  // The lines after the first list each engine's objection.
  const std::string message = error.get_message();
  return FailedPrecondition("cuDNN says: {:.300}",
                            message.substr(0, message.find('\n')));
}

// The frontend also reports by throwing, and nothing outside this file catches.
template <typename Function>
absl::Status CatchingFrontend(const Function& function) {
  try {
    return function();
  } catch (const std::exception& error) {
    return FailedPrecondition("cuDNN says: {:.300}", error.what());
  }
}

class FrontendPlan final : public CudnnPlan {
 public:
  FrontendPlan(const AttentionForward& op, std::vector<Tensor> operands,
               const CudnnTarget& target)
      : op_(op), operands_(std::move(operands)) {
    // Before any node is added, since each takes a copy.
    if (target.handle == nullptr) graph_.set_sm_version(target.architecture);
    graph_
        .set_io_data_type(op.q.dtype == DType::kBF16 ? fe::DataType_t::BFLOAT16
                                                     : fe::DataType_t::HALF)
        .set_intermediate_data_type(fe::DataType_t::FLOAT)
        .set_compute_data_type(fe::DataType_t::FLOAT);
  }

  void AddForward() {
    const auto [out, log_sum_exp] = graph_.sdpa(
        Input(kQ), Input(kK), Input(kV),
        Masked(fe::graph::SDPA_attributes()).set_generate_stats(true));
    Describe(*out, kOut).set_output(true);
    Describe(*log_sum_exp, kLogSumExp).set_output(true);
  }

  void AddBackward() {
    const auto [d_q, d_k, d_v] =
        graph_.sdpa_backward(Input(kQ), Input(kK), Input(kV), Input(kOut),
                             Input(kDOut), Input(kLogSumExp),
                             Masked(fe::graph::SDPA_backward_attributes())
                                 .set_deterministic_algorithm(true));
    Describe(*d_q, kDQ).set_output(true);
    Describe(*d_k, kDK).set_output(true);
    Describe(*d_v, kDV).set_output(true);
  }

  absl::Status Build(const CudnnTarget& target) {
    handle_ = target.handle;
    const std::vector heuristics = {fe::HeurMode_t::A,
                                    fe::HeurMode_t::FALLBACK};
    if (handle_ != nullptr) {
      RETURN_IF_ERROR(FromFrontend(graph_.build(handle_, heuristics)));
    } else {
      const auto gpu = std::make_shared<fe::DeviceProperties>();
      RETURN_IF_ERROR(FromFrontend(gpu->deserialize(
          {target.description.begin(), target.description.end()})));
      graph_.set_device_properties(gpu);
      RETURN_IF_ERROR(FromFrontend(graph_.build(heuristics)));
    }
    return FromFrontend(graph_.get_workspace_size(workspace_bytes_));
  }

  int64_t workspace_bytes() const override { return workspace_bytes_; }

  absl::Status Run(const std::vector<Tensor>& tensors, void* workspace,
                   cudaStream_t stream) override {
    std::unordered_map<int64_t, void*> pointers;
    for (int64_t i = 0; i < std::ssize(tensors); ++i)
      pointers[kQ + i] = tensors[i].data;
    return CatchingFrontend([&] {
      if (fe::detail::set_stream(handle_, stream) != CUDNN_STATUS_SUCCESS)
        return absl::InternalError("cuDNN refused the stream");
      return FromFrontend(graph_.execute(handle_, pointers, workspace));
    });
  }

 private:
  template <typename Attributes>
  Attributes Masked(Attributes attributes) const {
    attributes.set_attn_scale(static_cast<float>(1 / std::sqrt(op_.head_size)))
        .set_causal_mask(true);
    if (op_.window > 0 && op_.window < op_.sequence_length)
      attributes.set_diagonal_band_left_bound(static_cast<int>(op_.window));
    return attributes;
  }

  // Dimensions are always [sequence, head, token, element], and the strides say
  // how they lie.
  fe::graph::Tensor_attributes& Describe(fe::graph::Tensor_attributes& node,
                                         Operand operand) const {
    const Tensor& t = operands_[operand - kQ];
    const int64_t length = op_.sequence_length;
    node.set_uid(operand);
    if (operand == kLogSumExp) {
      return node.set_dim({t.rows / length, t.cols, length, 1})
          .set_stride({t.cols * length, length, 1, 1})
          .set_data_type(fe::DataType_t::FLOAT);
    }
    const int64_t size = op_.head_size;
    return node.set_dim({t.rows / length, t.cols / size, length, size})
        .set_stride({length * t.stride, size, t.stride, 1});
  }

  Node Input(Operand operand) {
    fe::graph::Tensor_attributes node;
    return graph_.tensor(Describe(node, operand));
  }

  AttentionForward op_;
  std::vector<Tensor> operands_;
  fe::graph::Graph graph_;
  cudnnHandle_t handle_ = nullptr;
  int64_t workspace_bytes_ = 0;
};

absl::StatusOr<std::unique_ptr<CudnnPlan>> BuildPlan(
    const AttentionForward& op, std::vector<Tensor> operands,
    void (FrontendPlan::*add)(), const CudnnTarget& target) {
  // cuDNN builds some plans beyond its documented limits without complaint.
  if (SizeOf(op.q.dtype) != 2 || op.head_size % 8 != 0 || op.head_size > 128) {
    return FailedPrecondition(
        "cuDNN needs BF16 or FP16, and a head size that is a multiple of 8 up "
        "to 128");
  }
  auto plan = std::make_unique<FrontendPlan>(op, std::move(operands), target);
  RETURN_IF_ERROR(CatchingFrontend([&] {
    (*plan.*add)();
    return plan->Build(target);
  }));
  return plan;
}

}  // namespace

absl::Status LoadCudnn() {
  fe::cudnn_dlhandle = dlopen("libcudnn.so.9", RTLD_NOW | RTLD_LOCAL);
  if (fe::cudnn_dlhandle == nullptr)
    return FailedPrecondition("libcudnn.so.9 is not on the library path");
  // cuDNN compiles with NVRTC, which in NVIDIA's wheels cannot find this part
  // of itself unless it is already loaded.
  dlopen(fmt::format("libnvrtc-builtins.so.{}.{}", CUDART_VERSION / 1000,
                     CUDART_VERSION / 10 % 100)
             .c_str(),
         RTLD_NOW);
  // Before it, backward is not deterministic on every GPU.
  constexpr size_t kLeastVersion = 91800;
  const size_t version = fe::detail::get_backend_version();
  if (version >= kLeastVersion) return absl::OkStatus();
  return FailedPrecondition("cuDNN is version 9.{}, and 9.18 is the least",
                            version / 100 % 100);
}

absl::StatusOr<CudnnHandle> CreateCudnnHandle() {
  cudnnHandle_t handle = nullptr;
  const cudnnStatus_t status = fe::detail::create_handle(&handle);
  if (status == CUDNN_STATUS_SUCCESS)
    return CudnnHandle(handle, fe::detail::destroy_handle);
  return FailedPrecondition("cuDNN did not start: {}",
                            fe::detail::get_error_string(status));
}

absl::StatusOr<std::unique_ptr<CudnnPlan>> CudnnPlan::Forward(
    const AttentionForward& op, const CudnnTarget& target) {
  return BuildPlan(op, OperandsOf(op), &FrontendPlan::AddForward, target);
}

absl::StatusOr<std::unique_ptr<CudnnPlan>> CudnnPlan::Backward(
    const AttentionBackward& op, const CudnnTarget& target) {
  return BuildPlan(op.forward, OperandsOf(op), &FrontendPlan::AddBackward,
                   target);
}

}  // namespace lockstep::cuda
