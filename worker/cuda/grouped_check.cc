#include "worker/cuda/grouped_check.h"

#include "base/logging.h"
#include "base/units.h"
#include "kernels/unfused.h"
#include "worker/cuda/known_matmuls.h"

namespace lockstep {
namespace {

using cuda::GroupedEngine;
using cuda::GroupedKernel;

std::vector<Range> UnevenGroups(int64_t rows, int64_t count) {
  Random random(1);
  std::vector<int64_t> totals = {0};
  for (int64_t i = 0; i < count; ++i) {
    const bool is_empty =
        (count > 2 && i % 8 == 1) || (count > 4 && i == count - 1);
    totals.push_back(totals.back() + (is_empty ? 0 : random.Between(1, 16)));
  }
  std::vector<Range> groups(count);
  for (int64_t i = 0; i < count; ++i)
    groups[i] = {rows * totals[i] / totals.back(),
                 rows * totals[i + 1] / totals.back()};
  return groups;
}

// Gives a grouped op memory of its own, and those groups.
class GroupedPlacer {
 public:
  GroupedPlacer(cuda::TrialBench& bench, AllocateElements allocate)
      : bench_(bench), allocate_(std::move(allocate)) {}

  absl::Status PlaceInputs(GroupedMatMul& op) {
    RETURN_IF_ERROR(Place(op.b));
    RETURN_IF_ERROR(PlaceTensor(op.a, allocate_));
    RETURN_IF_ERROR(PlaceTensor(op.bias, allocate_));
    return PlaceEnds(op.ends, op.a.rows);
  }
  absl::Status PlaceOutputs(GroupedMatMul& op) {
    RETURN_IF_ERROR(PlaceTensor(op.out, allocate_));
    return PlaceTensor(op.aux, allocate_);
  }

  absl::Status PlaceInputs(GroupedWeightGradient& op) {
    RETURN_IF_ERROR(PlaceTensor(op.a, allocate_));
    RETURN_IF_ERROR(PlaceTensor(op.b, allocate_));
    return PlaceEnds(op.ends, op.a.rows);
  }
  absl::Status PlaceOutputs(GroupedWeightGradient& op) { return Place(op.out); }

  const std::vector<Range>& groups() const { return groups_; }

 private:
  absl::Status Place(TensorStack& stack) {
    Tensor whole = stack.first;
    whole.rows += (stack.count - 1) * stack.spacing;
    RETURN_IF_ERROR(PlaceTensor(whole, allocate_));
    stack.first.data = whole.data;
    return absl::OkStatus();
  }

  absl::Status PlaceEnds(Tensor& ends, int64_t rows) {
    groups_ = UnevenGroups(rows, ends.cols);
    std::vector<int32_t> values(groups_.size());
    std::ranges::transform(groups_, values.begin(), &Range::end);
    RETURN_IF_ERROR(PlaceTensor(ends, allocate_));
    bench_.stream().Copy(values.data(), ends.data, ends.bytes());
    return bench_.stream().Synchronize();
  }

  cuda::TrialBench& bench_;
  AllocateElements allocate_;
  std::vector<Range> groups_;
};

// Calls function(op), and again with fewer experts if it runs out of memory.
template <typename Function>
absl::Status WithRoomFor(const cuda::GroupedOp& grouped,
                         const Function& function) {
  return std::visit(
      [&]<typename Grouped>(Grouped op) {
        constexpr int64_t kFewExperts = 3;
        absl::Status status = function(op);
        if (!absl::IsResourceExhausted(status) || op.ends.cols <= kFewExperts)
          return status;
        op.ends.cols = kFewExperts;
        if constexpr (std::is_same_v<Grouped, GroupedMatMul>) {
          op.b.count = kFewExperts;
          op.bias = op.bias.Rows({0, kFewExperts});
        } else {
          op.out.count = kFewExperts;
        }
        return function(op);
      },
      grouped);
}

class GroupedCheck {
 public:
  GroupedCheck(cuda::CudaDevice& device, cuda::TrialBench& bench,
               GroupedKernel kernel)
      : bench_(bench),
        kernel_(kernel),
        known_(device, bench),
        placer_(bench, std::bind_front(&KnownMatMuls::Allocate, &known_)) {}

  absl::Status Run(GroupedMatMul got) {
    if (got.scale != 1) got.scale = KnownMatMuls::kScale;
    RETURN_IF_ERROR(placer_.PlaceInputs(got));
    GroupedMatMul want = got;
    RETURN_IF_ERROR(placer_.PlaceOutputs(got));
    RETURN_IF_ERROR(placer_.PlaceOutputs(want));
    return Compare(got, want);
  }

  absl::Status Run(GroupedWeightGradient got) {
    RETURN_IF_ERROR(placer_.PlaceInputs(got));
    GroupedWeightGradient want = got;
    want.out.spacing = 0;  // One matrix serves each group in turn.
    RETURN_IF_ERROR(placer_.PlaceOutputs(got));
    RETURN_IF_ERROR(placer_.PlaceOutputs(want));
    // One kind both starts a gradient and adds to it.
    for (const bool accumulate : {false, true}) {
      got.accumulate = want.accumulate = accumulate;
      RETURN_IF_ERROR(Compare(got, want));
    }
    return absl::OkStatus();
  }

 private:
  // No two groups have the same values.
  static uint32_t SeedOf(int64_t group) { return group * 1009; }

  template <typename Grouped>
  absl::Status Compare(const Grouped& got, const Grouped& want) {
    const std::vector<Range>& groups = placer_.groups();
    for (int64_t i = 0; i < std::ssize(groups); ++i) {
      const MatMul own = got.ForGroup(i, groups[i]);
      // An empty group's matrix stays NaN.
      if (groups[i].size() > 0)
        RETURN_IF_ERROR(known_.WriteInputs(own, SeedOf(i)));
      RETURN_IF_ERROR(known_.WritePriorOutputs(own, SeedOf(i)));
    }
    RETURN_IF_ERROR(GroupedEngine::RunOn(kernel_, got, bench_.queue()));
    for (int64_t i = 0; i < std::ssize(groups); ++i) {
      const MatMul own = want.ForGroup(i, groups[i]);
      if (own.out.rows == 0) continue;
      RETURN_IF_ERROR(WriteResult(own, SeedOf(i)));
      RETURN_IF_ERROR(WithContext(
          fmt::format("in a group of {}", Plural(groups[i].size(), "row")),
          known_.CompareOutputs(got.ForGroup(i, groups[i]), own)));
    }
    return absl::OkStatus();
  }

  absl::Status WriteResult(const MatMul& op, uint32_t seed) {
    absl::Status status = known_.WritePriorOutputs(op, seed);
    RunUnfused(op, [&]<typename Plain>(const Plain& plain) {
      if constexpr (std::is_same_v<Plain, MatMul>) {
        status.Update(known_.WriteSums(plain, seed));
      } else {
        bench_.stream().Run(plain);
      }
    });
    return status;
  }

  cuda::TrialBench& bench_;
  const GroupedKernel kernel_;
  KnownMatMuls known_;
  GroupedPlacer placer_;
};

}  // namespace

absl::Status CheckGrouped(cuda::CudaDevice& device, cuda::TrialBench& bench,
                          const cuda::GroupedOp& op, GroupedKernel kernel) {
  return WithRoomFor(op, [&](const auto& typed) {
    return GroupedCheck(device, bench, kernel).Run(typed);
  });
}

absl::StatusOr<bool> IsFaster(cuda::CudaDevice& device,
                              const cuda::GroupedOp& op, GroupedKernel kernel,
                              GroupedKernel other) {
  double seconds = 0;
  double other_seconds = 0;
  RETURN_IF_ERROR(WithRoomFor(op, [&](auto typed) -> absl::Status {
    cuda::TrialBench bench(device);
    GroupedPlacer placer(bench, [&](DType dtype, int64_t count) {
      return dtype == DType::kI32 ? bench.Zeros(dtype, 1, count)
                                  : bench.Normal(dtype, 1, count);
    });
    RETURN_IF_ERROR(placer.PlaceInputs(typed));
    RETURN_IF_ERROR(placer.PlaceOutputs(typed));
    const auto time = [&](GroupedKernel one) {
      return bench.Time(
          [&] { return GroupedEngine::RunOn(one, typed, bench.queue()); });
    };
    ASSIGN_OR_RETURN(other_seconds, time(other));
    ASSIGN_OR_RETURN(seconds, time(kernel));
    return absl::OkStatus();
  }));
  LogInfo("The grouped matmul {} takes {:.3f} ms on {}, and {:.3f} ms on {}.",
          GroupedEngine::KindOf(op), 1e3 * other_seconds, NameOf(other),
          1e3 * seconds, NameOf(kernel));
  return seconds < cuda::TrialBench::kWinningShare * other_seconds;
}

}  // namespace lockstep
