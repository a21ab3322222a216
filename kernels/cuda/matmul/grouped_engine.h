#pragma once

#include <functional>
#include <map>
#include <string>
#include <string_view>
#include <variant>

#include "base/status.h"
#include "kernels/cuda/cuda_ops.h"

namespace lockstep::cuda {

using GroupedOp = std::variant<GroupedMatMul, GroupedWeightGradient>;

// Simplest first. Each falls back on the one before it.
enum class GroupedKernel : uint8_t { kPlain, kMma, kHopper };

// Output folders store it.
std::string_view NameOf(GroupedKernel kernel);

// Runs each kind of grouped matmul on the kernel that was chosen for it.
// Nothing here depends on timing.
class GroupedEngine {
 public:
  // All that the choice depends on, which the number of rows is not. Output
  // folders store it.
  static std::string KindOf(const GroupedOp& op);
  // kHopper also needs sm_90.
  static bool Supports(GroupedKernel kernel, const GroupedOp& op);
  // The kernel must support the op.
  static absl::Status RunOn(GroupedKernel kernel, const GroupedOp& op,
                            const Queue& queue);

  // For kinds with no choice. It starts as kMma.
  void UseByDefault(GroupedKernel kernel) { default_ = kernel; }
  void Choose(const std::string& kind, GroupedKernel kernel) {
    chosen_[kind] = kernel;
  }

  // Run calls it first. It may use the engine. Null for none.
  using Hook = std::function<absl::Status(const GroupedOp&)>;
  void BeforeEachRun(Hook hook) { hook_ = std::move(hook); }

  absl::Status Run(const GroupedOp& op, const Queue& queue);

 private:
  GroupedKernel default_ = GroupedKernel::kMma;
  std::map<std::string, GroupedKernel> chosen_;  // By KindOf.
  Hook hook_;
};

}  // namespace lockstep::cuda
