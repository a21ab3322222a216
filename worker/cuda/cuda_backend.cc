#include "base/environment.h"
#include "base/logging.h"
#include "base/nccl_settings.h"
#include "comm/gloo_communicator.h"
#include "comm/nccl_communicator.h"
#include "kernels/cuda/attention/cudnn_plan.h"
#include "model/layer_spec.h"
#include "proto/job_models.h"
#include "proto/worker_task.h"
#include "worker/backend.h"
#include "worker/cuda/attention_choice.h"
#include "worker/cuda/delta_rule_trial.h"
#include "worker/cuda/dropout_trial.h"
#include "worker/cuda/fp8_outputs.h"
#include "worker/cuda/fusion_trial.h"
#include "worker/cuda/grouped_choice.h"
#include "worker/cuda/matmul_choice.h"
#include "worker/cuda/numa.h"
#include "worker/cuda/stale_choices.h"
#include "worker/self_test.h"

namespace lockstep {
namespace {

absl::Status CheckGpuLimits(std::string_view role, const Architecture& model) {
  int64_t widest_norm = model.width;
  int64_t widest_head = 0;
  for (const AttentionSpec& attention : model.All<AttentionSpec>()) {
    widest_head = std::max(widest_head, attention.head_size);
    if (attention.qk_norm == AttentionSpec::QkNorm::kAllHeads)
      widest_norm = std::max(widest_norm, attention.query_width());
  }
  if (widest_norm <= cuda::kMaxNormWidth && widest_head <= cuda::kMaxHeadSize)
    return absl::OkStatus();
  return FailedPrecondition(
      "The {} is {} wide with heads of {}, but on a GPU the limits are {} "
      "and {}. Use another model, or `device: cpu`.",
      role, widest_norm, widest_head, cuda::kMaxNormWidth, cuda::kMaxHeadSize);
}

std::vector<GatedDeltaSpec> DeltaLayersOf(const v1::ResolvedJob& job) {
  std::vector<GatedDeltaSpec> layers;
  for (const v1::ModelShape* shape : ShapesOf(job)) {
    const auto own = Architecture::Of(*shape).Distinct<GatedDeltaSpec>();
    layers.insert(layers.end(), own.begin(), own.end());
  }
  return layers;
}

class CudaBackend final : public Backend {
 public:
  explicit CudaBackend(std::unique_ptr<cuda::CudaDevice> device)
      : device_(std::move(device)) {
    device_->matmul().AllowHopper(device_->architecture() == 90);
    if (device_->architecture() == 90)
      device_->grouped().UseByDefault(cuda::GroupedKernel::kHopper);
  }

  // For a task that has no dry run to learn its matmuls from.
  void CheckEachNewMatMul() {
    const auto warn = [](const std::string& text) { LogWarning("{}", text); };
    checked_.emplace(*device_, warn);
    checked_grouped_.emplace(*device_, warn);
    CheckDeltaRuleAtFirstUse(*device_, warn);
  }

  Device& device() override { return *device_; }

  absl::Status Prepare(const v1::ResolvedJob& job,
                       Preparation& preparation) override {
    RETURN_IF_ERROR(CheckGpuLimits("model", Architecture::Of(job.shape())));
    if (job.has_teacher())
      RETURN_IF_ERROR(
          CheckGpuLimits("teacher", Architecture::Of(job.teacher().shape())));
    if (WorkloadOf(job.spec()).fp8 && !HasFp8())
      return FailedPrecondition(
          "training.precision is fp8, but {} has no FP8 Tensor Cores. Use "
          "bf16.",
          device_->Description());
    LogInfo("Using {} of CUDA_VISIBLE_DEVICES={}.", device_->uuid(),
            Variable({"CUDA_VISIBLE_DEVICES"}));
    device_->matmul().AllowTf32(job.spec().tuning().tf32());
    // The others serve a job only once they have passed their trial.
    device_->grouped().UseByDefault(cuda::GroupedKernel::kPlain);
    device_->UseTensorCoresForDropout(false);
    device_->UseTensorCoresForDeltaRule(false);
    device_->UseAttention(cuda::CreatePlainWideAttention());
    // The self-tests' matmuls too, so that a wrong algorithm ends no job.
    CheckedMatMuls checked(*device_, [&](const std::string& text) {
      preparation.decides ? preparation.notify(text) : LogWarning("{}", text);
    });
    RETURN_IF_ERROR(CheckKernelsOf(job, *device_));
    if (preparation.decides)
      ForgetStaleChoices(*device_, cuda::CudnnVersion(), preparation);
    RETURN_IF_ERROR(
        TryFusedKernels(FusedScenariosOf(job), *device_, preparation));
    const v1::ResolvedJob sound =
        preparation.may_fuse ? job : WithoutFusion(job);
    RETURN_IF_ERROR(ChooseAttention(sound, *device_,
                                    cuda::AttentionCandidates(), preparation));
    RETURN_IF_ERROR(AllowSoundFp8Outputs(sound, *device_, preparation));
    RETURN_IF_ERROR(TryDropoutOnTensorCores(sound, *device_, preparation));
    RETURN_IF_ERROR(TryDeltaRuleOnTensorCores(DeltaLayersOf(job),
                                              WorkloadOf(job.spec()).compute,
                                              *device_, preparation));
    return ChooseMatMuls(sound, *device_, checked, preparation);
  }

  std::vector<std::string> OtherAttentionEngines() override {
    std::vector<std::string> names;
    for (const cuda::AttentionCandidate& candidate :
         cuda::SelfTestedAttentionCandidates()) {
      if (candidate.takes_every_op && candidate.create(*device_, {}).ok())
        names.push_back(candidate.name);
    }
    return names;
  }

  void UseAttention(const std::string& engine) override {
    for (const cuda::AttentionCandidate& candidate :
         cuda::SelfTestedAttentionCandidates()) {
      if (candidate.name == engine)
        device_->UseAttention(candidate.create(*device_, {}).value());
    }
  }

  bool HasFp8() const override {
    return device_->architecture() >= kLeastFp8Architecture;
  }

  std::optional<int64_t> UsedBytes() override {
    const auto free = device_->FreeBytes();
    return free.ok() ? std::optional(device_->total_bytes() - *free)
                     : std::nullopt;
  }

  absl::StatusOr<std::unique_ptr<Communicator>> Connect(
      const GangOptions& options, Rendezvous& rendezvous) override {
    // A lone rank's Gloo does nothing, and takes no GPU memory to do it.
    return options.size == 1 ? ConnectGloo(options, rendezvous)
                             : ConnectNccl(*device_, options, rendezvous);
  }

 private:
  std::unique_ptr<cuda::CudaDevice> device_;
  std::optional<CheckedMatMuls> checked_;
  std::optional<CheckedGroupedMatMuls> checked_grouped_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<Backend>> OpenBackend(
    const internal::WorkerTask& task) {
  const internal::GpuAssignment& assignment = GpusOf(task);
  const v1::Gpu& gpu = assignment.gpus(assignment.local_rank());
  if (gpu.has_numa_node()) {
    if (const absl::Status bound = BindToNumaNode(gpu.numa_node()); !bound.ok())
      LogWarning("Not bound to the GPU's NUMA node. {}", MessageOf(bound));
  }
  ConfigureNccl(GangOptionsOf(task.train()));
  // Ranks that share a GPU see it once.
  const bool sees_it_first =
      PhysicalUuid(gpu) == PhysicalUuid(assignment.gpus(0));
  ASSIGN_OR_RETURN(
      auto device,
      cuda::CudaDevice::Open(sees_it_first ? 0 : assignment.local_rank()));
  if (const int blocks =
          std::atoi(NcclValue(ReadNcclSettings(), "NCCL_MAX_CTAS").c_str());
      blocks > 0)
    device->SetCollectiveMultiprocessors(blocks);
  if (device->uuid() != PhysicalUuid(gpu)) {
    return Error(absl::StatusCode::kInternal,
                 "CUDA opened {} in place of {}. Restart the agent, so that it "
                 "looks for its GPUs again.",
                 device->uuid(), gpu.uuid());
  }
  auto backend = std::make_unique<CudaBackend>(std::move(device));
  if (task.has_eval() || task.has_sample()) backend->CheckEachNewMatMul();
  return backend;
}

}  // namespace lockstep
