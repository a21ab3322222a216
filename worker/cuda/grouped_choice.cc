#include "worker/cuda/grouped_choice.h"

#include <algorithm>
#include <map>

#include "base/stopwatch.h"
#include "base/units.h"
#include "kernels/cuda/matmul/grouped_kernels.h"
#include "worker/cuda/grouped_check.h"
#include "worker/cuda/kernel_trial.h"

namespace lockstep {
namespace {

using cuda::GroupedEngine;
using cuda::GroupedKernel;
using cuda::GroupedOp;

std::string TitleOf(GroupedKernel kernel) {
  return fmt::format("The {} kernel for grouped matmuls", NameOf(kernel));
}

std::string LeftOutBecause(GroupedKernel kernel, const absl::Status& status) {
  return fmt::format("{} is left out, so the experts run more slowly: {}.",
                     TitleOf(kernel), MessageOf(status));
}

int MmaTileSideOf(const GroupedOp& op) {
  return std::visit([](const auto& one) { return cuda::MmaTileSide(one); }, op);
}

absl::Status CheckKernelOn(cuda::CudaDevice& device, cuda::TrialBench& bench,
                           const GroupedOp& op, GroupedKernel kernel) {
  absl::Status status = CheckGrouped(device, bench, op, kernel);
  if (!absl::IsDataLoss(status)) return status;
  const std::string kind = GroupedEngine::KindOf(op);
  if (kernel != GroupedKernel::kPlain)
    return DataLoss("it is wrong for {}: {}", kind, MessageOf(status));
  return FailedPrecondition(
      "No kernel is right on {} for the grouped matmul {}: {}. `lockstep "
      "selftest` on that node checks them all.",
      device.Description(), kind, MessageOf(status));
}

class GroupedChooser {
 public:
  GroupedChooser(std::span<const GroupedOp> ops, const v1::JobSpec& spec,
                 cuda::CudaDevice& device, Preparation& preparation)
      : ops_(ops),
        spec_(spec),
        device_(device),
        preparation_(preparation),
        bench_(device) {}

  absl::Status Choose() {
    const Stopwatch stopwatch;
    for (const GroupedOp& op : ops_) {
      const std::string name = GroupedEngine::KindOf(op);
      Kind& kind = kinds_[name];
      kind.ops.push_back(&op);
      ASSIGN_OR_RETURN(kind.stored, StoredPick(name));
    }
    RETURN_IF_ERROR(Try(GroupedKernel::kMma));
    if (device_.architecture() == 90)
      RETURN_IF_ERROR(Try(GroupedKernel::kHopper));
    for (const auto& [name, kind] : kinds_) {
      if (kind.pick == GroupedKernel::kPlain)
        RETURN_IF_ERROR(Check(kind, kind.pick));
      device_.grouped().Choose(name, kind.pick);
      if (preparation_.decides)
        preparation_.choices[KeyOf(name)] = NameOf(kind.pick);
    }
    LogInfo("Checked {} in {}.", Plural(std::ssize(ops_), "grouped matmul"),
            FormatSeconds(stopwatch.Seconds()));
    return absl::OkStatus();
  }

 private:
  struct Kind {
    std::vector<const GroupedOp*> ops;
    std::optional<GroupedKernel> stored;
    GroupedKernel pick = GroupedKernel::kPlain;  // So far.
  };

  // Output folders store it.
  static std::string KeyOf(std::string_view name) {
    return fmt::format("grouped {}", name);
  }

  absl::StatusOr<std::optional<GroupedKernel>> StoredPick(
      const std::string& kind) const {
    const auto stored = preparation_.choices.find(KeyOf(kind));
    if (stored == preparation_.choices.end()) return std::nullopt;
    for (const GroupedKernel kernel :
         {GroupedKernel::kPlain, GroupedKernel::kMma, GroupedKernel::kHopper}) {
      if (stored->second == NameOf(kernel)) return kernel;
    }
    return FailedPrecondition(
        "In {}/kernel-choices.txt, \"{}\" names no kernel. Remove that line.",
        spec_.output_dir(), stored->first);
  }

  absl::Status Check(const Kind& kind, GroupedKernel kernel) {
    for (const GroupedOp* op : kind.ops)
      RETURN_IF_ERROR(CheckKernelOn(device_, bench_, *op, kernel));
    return absl::OkStatus();
  }

  // Whether `kernel` should replace the kind's pick so far.
  absl::StatusOr<bool> Improves(const Kind& kind, GroupedKernel kernel) {
    if (kind.stored || kind.pick == GroupedKernel::kPlain) return true;
    const GroupedOp& op = *kind.ops.front();
    if (preparation_.decides && spec_.tuning().measure_matmuls())
      return IsFaster(device_, op, kernel, kind.pick);
    return MmaTileSideOf(op) == cuda::kLargeMmaSide;
  }

  // The kernels before a stored pick are checked too, since it may fall back.
  absl::Status Try(GroupedKernel kernel) {
    const std::string name = KeyOf(NameOf(kernel));
    KernelTrial trial(device_, preparation_,
                      {.name = name, .title = TitleOf(kernel)});
    std::vector<Kind*> wanting;
    for (auto& [unused, kind] : kinds_) {
      if (GroupedEngine::Supports(kernel, *kind.ops.front()) &&
          kind.stored.value_or(kernel) >= kernel)
        wanting.push_back(&kind);
    }
    if (wanting.empty() || trial.WasLeftOut()) return absl::OkStatus();
    if (preparation_.decides &&
        std::ranges::any_of(wanting, [](Kind* kind) { return !kind->stored; }))
      RETURN_IF_ERROR(trial.LeaveOutUntilProven());
    std::vector<Kind*> won;
    absl::Status status = trial.Run(KernelTrial::kSelfTestSeconds, [&] {
      for (Kind* kind : wanting) {
        ASSIGN_OR_RETURN(const bool improves, Improves(*kind, kernel));
        if (!improves) continue;
        RETURN_IF_ERROR(Check(*kind, kernel));
        won.push_back(kind);
      }
      return absl::OkStatus();
    });
    RETURN_IF_ERROR(device_.health().status());
    if (status.ok()) {
      for (Kind* kind : won) kind->pick = kernel;
    } else if (absl::IsResourceExhausted(status)) {
      // That is no fault of the kernel's, and a later attempt may have room.
      preparation_.choices.erase(KernelTrial::UnusableKey(name));
      if (preparation_.decides)
        RETURN_IF_ERROR(preparation_.keep(preparation_.choices));
      return status;
    } else if (preparation_.decides) {
      preparation_.notify(LeftOutBecause(kernel, status));
    } else {
      LogWarning("{}", LeftOutBecause(kernel, status));
    }
    return absl::OkStatus();
  }

  const std::span<const GroupedOp> ops_;
  const v1::JobSpec& spec_;
  cuda::CudaDevice& device_;
  Preparation& preparation_;
  cuda::TrialBench bench_;
  std::map<std::string, Kind> kinds_;  // By KindOf.
};

}  // namespace

absl::Status ChooseGroupedKernels(std::span<const GroupedOp> ops,
                                  const v1::JobSpec& spec,
                                  cuda::CudaDevice& device,
                                  Preparation& preparation) {
  if (ops.empty()) return absl::OkStatus();
  return GroupedChooser(ops, spec, device, preparation).Choose();
}

CheckedGroupedMatMuls::CheckedGroupedMatMuls(
    cuda::CudaDevice& device, std::function<void(const std::string&)> warn)
    : device_(device), warn_(std::move(warn)) {
  device.grouped().UseByDefault(best_);
  device.grouped().BeforeEachRun(
      std::bind_front(&CheckedGroupedMatMuls::CheckIfNew, this));
}

absl::Status CheckedGroupedMatMuls::CheckIfNew(const GroupedOp& op) {
  const GroupedKernel kernel =
      GroupedEngine::Supports(best_, op) ? best_ : GroupedKernel::kPlain;
  if (!checked_.emplace(GroupedEngine::KindOf(op), kernel, MmaTileSideOf(op))
           .second)
    return absl::OkStatus();
  cuda::TrialBench bench(device_);
  absl::Status status = CheckKernelOn(device_, bench, op, kernel);
  if (!absl::IsDataLoss(status)) return status;
  warn_(LeftOutBecause(kernel, status));
  best_ = GroupedKernel::kPlain;
  device_.grouped().UseByDefault(best_);
  return CheckIfNew(op);
}

}  // namespace lockstep
