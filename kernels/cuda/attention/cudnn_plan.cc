#include "kernels/cuda/attention/cudnn_plan.h"

#include <cudnn_frontend.h>
#include <dlfcn.h>

#include <cstdlib>

#include "kernels/cuda/attention/cudnn_engine.h"
#include "kernels/cuda/cuda_device.h"
#include "kernels/cuda/library_version.h"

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
// The ids of a DocumentTable's arrays. Offsets add that of their matrix.
constexpr int64_t kQueryLengths = 10;
constexpr int64_t kKeyLengths = 11;
constexpr int64_t kOffsets = 20;

// On sm_90, this has the frontend pick the deterministic backward whose
// workspace is linear in the tokens, where cuDNN has it. It is set before main,
// while no other thread can be reading the environment.
[[maybe_unused]] const int kLinearWorkspace =
    setenv("CUDNN_FRONTEND_ATTN_DP_WORKSPACE_LIMIT", "0", /*overwrite=*/0);

struct CudnnTarget {
  cudnnHandle_t handle = nullptr;  // Or else the description.
  std::string description;
  int architecture = 0;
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
               int slots, const CudnnTarget& target)
      : op_(op), operands_(std::move(operands)), slots_(slots) {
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
    auto attributes = Masked(fe::graph::SDPA_backward_attributes());
    attributes.set_deterministic_algorithm(true);
    // Or its workspace would be for a whole sequence in every slot.
    if (slots_ > 0)
      attributes.set_max_total_seq_len_q(op_.q.rows)
          .set_max_total_seq_len_kv(op_.q.rows);
    const auto [d_q, d_k, d_v] =
        graph_.sdpa_backward(Input(kQ), Input(kK), Input(kV), Input(kOut),
                             Input(kDOut), Input(kLogSumExp), attributes);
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

  absl::Status Run(const std::vector<Tensor>& tensors, DocumentTable* table,
                   void* workspace, cudaStream_t stream) override {
    std::unordered_map<int64_t, void*> pointers;
    for (int64_t i = 0; i < std::ssize(tensors); ++i) {
      pointers[kQ + i] = tensors[i].data;
      if (slots_ > 0) pointers[kOffsets + kQ + i] = table->offsets[i];
    }
    if (slots_ > 0)
      pointers[kQueryLengths] = pointers[kKeyLengths] = table->lengths;
    return CatchingFrontend([&] {
      if (fe::detail::set_stream(handle_, stream) != CUDNN_STATUS_SUCCESS)
        return absl::InternalError("cuDNN refused the stream");
      return FromFrontend(graph_.execute(handle_, pointers, workspace));
    });
  }

 private:
  Node Vector(int64_t id, int64_t size, fe::DataType_t type) {
    return graph_.tensor(fe::graph::Tensor_attributes()
                             .set_uid(id)
                             .set_dim({size, 1, 1, 1})
                             .set_stride({1, 1, 1, 1})
                             .set_data_type(type));
  }

  template <typename Attributes>
  Attributes Masked(Attributes attributes) {
    attributes.set_attn_scale(op_.scale).set_causal_mask(true);
    if (op_.window > 0 && op_.window < op_.sequence_length)
      attributes.set_diagonal_band_left_bound(static_cast<int>(op_.window));
    if (slots_ > 0) {
      attributes.set_padding_mask(true)
          .set_seq_len_q(Vector(kQueryLengths, slots_, fe::DataType_t::INT32))
          .set_seq_len_kv(Vector(kKeyLengths, slots_, fe::DataType_t::INT32));
    }
    return attributes;
  }

  // Dimensions are always [sequence or slot, head, token, element], and the
  // strides say how they lie.
  fe::graph::Tensor_attributes& Describe(fe::graph::Tensor_attributes& node,
                                         Operand operand) {
    const Tensor& t = operands_[operand - kQ];
    const int64_t length = op_.sequence_length;
    const int64_t size = operand == kLogSumExp ? 1 : op_.head_size;
    node.set_uid(operand)
        .set_dim({slots_ > 0 ? slots_ : t.rows / length, t.cols / size, length,
                  size})
        .set_stride({length * t.stride, size, t.stride, 1});
    if (operand == kLogSumExp) {
      node.set_data_type(fe::DataType_t::FLOAT);
      if (slots_ == 0) node.set_stride({t.cols * length, length, 1, 1});
    }
    if (slots_ > 0)
      node.set_ragged_offset(
          Vector(kOffsets + operand, slots_ + 1, fe::DataType_t::INT64));
    return node;
  }

  Node Input(Operand operand) {
    fe::graph::Tensor_attributes node;
    return graph_.tensor(Describe(node, operand));
  }

  AttentionForward op_;
  std::vector<Tensor> operands_;
  int slots_;
  fe::graph::Graph graph_;
  cudnnHandle_t handle_ = nullptr;
  int64_t workspace_bytes_ = 0;
};

class FrontendPlanner final : public CudnnPlanner {
 public:
  explicit FrontendPlanner(CudnnTarget target) : target_(std::move(target)) {}
  ~FrontendPlanner() override {
    if (target_.handle != nullptr) fe::detail::destroy_handle(target_.handle);
  }

  int version() const override {
    return static_cast<int>(fe::detail::get_backend_version());
  }

  absl::StatusOr<std::unique_ptr<CudnnPlan>> Plan(const AttentionForward& op,
                                                  int slots) override {
    return Build(op, OperandsOf(op), slots, &FrontendPlan::AddForward);
  }

  absl::StatusOr<std::unique_ptr<CudnnPlan>> Plan(const AttentionBackward& op,
                                                  int slots) override {
    return Build(op.forward, OperandsOf(op), slots, &FrontendPlan::AddBackward);
  }

 private:
  // cuDNN builds some plans beyond its documented limits without complaint.
  absl::Status CheckLimits(const AttentionForward& op, bool packed) const {
    const bool hopper = target_.architecture == 90;
    const bool blackwell = target_.architecture / 10 == 10;
    const bool wide_heads =
        hopper || (blackwell && version() >= (packed ? 92500 : 92300));
    const int64_t most = wide_heads ? 256 : 128;
    if (SizeOf(op.q.dtype) != 2 || op.head_size % 8 != 0 ||
        op.head_size > most) {
      return FailedPrecondition(
          "cuDNN needs BF16 or FP16, and a head size that is a multiple of 8 "
          "up to {}",
          most);
    }
    if (!packed || (blackwell && version() >= 91801) ||
        (hopper && version() >= 92500))
      return absl::OkStatus();
    return FailedPrecondition(
        "cuDNN's backward for packed documents repeats its bits only on sm_100 "
        "from 9.18.1 and on sm_90 from 9.25, and this is 9.{} on sm_{}",
        version() / 100 % 100, target_.architecture);
  }

  absl::StatusOr<std::unique_ptr<CudnnPlan>> Build(
      const AttentionForward& op, std::vector<Tensor> operands, int slots,
      void (FrontendPlan::*add)()) const {
    RETURN_IF_ERROR(CheckLimits(op, slots > 0));
    auto plan =
        std::make_unique<FrontendPlan>(op, std::move(operands), slots, target_);
    RETURN_IF_ERROR(CatchingFrontend([&] {
      (*plan.*add)();
      return plan->Build(target_);
    }));
    return plan;
  }

  const CudnnTarget target_;
};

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

}  // namespace

AttentionCandidate CudnnAttention() {
  return {.name = "cudnn",
          .create = [](CudaDevice& device, const AttentionNeeds& needs)
              -> absl::StatusOr<std::unique_ptr<AttentionEngine>> {
            ASSIGN_OR_RETURN(auto planner,
                             CudnnPlanner::Create(device.architecture()));
            return CreateCudnnEngine(std::move(planner), device, needs);
          }};
}

absl::StatusOr<std::unique_ptr<CudnnPlanner>> CudnnPlanner::Create(
    int architecture, const std::string& description) {
  RETURN_IF_ERROR(LoadCudnn());
  CudnnTarget target{.description = description, .architecture = architecture};
  if (description.empty()) {
    if (const cudnnStatus_t status = fe::detail::create_handle(&target.handle))
      return FailedPrecondition("cuDNN did not start: {}",
                                fe::detail::get_error_string(status));
  }
  return std::make_unique<FrontendPlanner>(std::move(target));
}

std::string CudnnVersion() {
  // One that is too old has a version too.
  if (!LoadCudnn().ok() && fe::cudnn_dlhandle == nullptr) return "none";
  return SpellLibraryVersion(fe::detail::get_backend_version());
}

}  // namespace lockstep::cuda
