#include "worker/cuda/job_matmuls.h"

#include <set>

#include "kernels/cuda/trial_bench.h"
#include "kernels/unfused.h"
#include "worker/cuda/dry_warm_up.h"

namespace lockstep {
namespace {

class MatMulList {
 public:
  explicit MatMulList(cuda::CudaDevice& device)
      : engine_(device.matmul()), idle_(device) {}

  void Add(const MatMul& op, bool beside_collectives) {
    idle_.stream().ExpectCollectives(beside_collectives);
    std::string kind = engine_.KindOf(op, idle_.queue());
    if (!kinds_.insert(kind).second) return;
    if (op.has_epilogue()) Add(WithoutEpilogue(op), beside_collectives);
    matmuls_.dense.push_back(
        {op, beside_collectives, is_usual_, std::move(kind)});
  }

  template <typename Grouped>
  void AddGrouped(const Grouped& op) {
    if (grouped_shapes_.emplace(cuda::GroupedEngine::KindOf(op), op.a.rows)
            .second)
      matmuls_.grouped.emplace_back(op);
  }

  void EndUsualOnes() { is_usual_ = false; }
  JobMatMuls Take() { return std::move(matmuls_); }

 private:
  cuda::MatMulEngine& engine_;
  cuda::TrialBench idle_;
  std::set<std::string> kinds_;
  std::set<std::pair<std::string, int64_t>> grouped_shapes_;
  JobMatMuls matmuls_;
  bool is_usual_ = true;
};

class MatMulRecorder final : public DryRunStream {
 public:
  explicit MatMulRecorder(MatMulList& list) : list_(list) {}

  void Run(const Op& op) override {
    if (const auto* matmul = std::get_if<MatMul>(&op))
      list_.Add(*matmul, beside_collectives_);
    if (const auto* grouped = std::get_if<GroupedMatMul>(&op))
      list_.AddGrouped(*grouped);
    if (const auto* gradient = std::get_if<GroupedWeightGradient>(&op))
      list_.AddGrouped(*gradient);
  }
  void ExpectCollectives(bool expected) override {
    beside_collectives_ = expected;
  }

 private:
  MatMulList& list_;
  bool beside_collectives_ = false;
};

// Those that any rank cuts from global batches of these sizes.
std::set<int64_t> MicroBatchSizesOf(const Workload& work,
                                    const std::set<int64_t>& batch_sizes) {
  std::set<int64_t> sizes;
  // A rank with nothing to do still takes part in fetching the weights.
  if (work.shard_weights) sizes.insert(1);
  for (const int64_t global : batch_sizes) {
    for (const int64_t own :
         {global / work.data_ranks(), CeilDiv(global, work.data_ranks())}) {
      const int64_t passes = CeilDiv(own, work.micro_batch_size);
      if (passes > 0) sizes.insert({own / passes, CeilDiv(own, passes)});
    }
  }
  return sizes;
}

// Those, and the micro-batches of pairs or unpacked examples, which fill any
// number of rows. A few rows may be shorter.
std::vector<BatchFeeder::Shape> MicroBatchShapesOf(
    const v1::JobSpec& spec, const std::set<int64_t>& batch_sizes) {
  const Workload work = WorkloadOf(spec);
  std::vector<BatchFeeder::Shape> shapes;
  const bool is_unpacked = spec.data().has_packing() && !spec.data().packing();
  if (!work.has_pairs && !is_unpacked) {
    for (const int64_t size : MicroBatchSizesOf(work, batch_sizes))
      shapes.push_back({size});
  } else if (!batch_sizes.empty()) {
    for (int64_t rows = 1; rows <= work.micro_batch_size; ++rows) {
      for (const int64_t length : GpuRowLengths(work.whole_length())) {
        // Two rows of half the length would have been one.
        const bool may_be_short =
            rows <= kMostShortRows &&
            (rows == 1 || 2 * length > work.whole_length());
        if (may_be_short || length == work.whole_length())
          shapes.push_back(
              {.sequences = rows, .row_length = work.PartLength(length)});
      }
    }
  }
  return shapes;
}

}  // namespace

absl::StatusOr<JobMatMuls> MatMulsOf(const v1::ResolvedJob& job,
                                     const Preparation& preparation,
                                     cuda::CudaDevice& device) {
  MatMulList list(device);
  const auto queue_rarer_shapes = [&](Trainer& trainer) {
    list.EndUsualOnes();
    // Token shards have no untrained tokens.
    const int fewest_parts =
        preparation.packed_positions.empty() ? BatchFeeder::kParts : 1;
    for (int parts = BatchFeeder::kParts; parts >= fewest_parts; --parts) {
      for (BatchFeeder::Shape shape :
           MicroBatchShapesOf(job.spec(), preparation.training_batch_sizes)) {
        shape.classified_parts = parts;
        trainer.WarmUpStep(shape);
      }
      for (BatchFeeder::Shape shape :
           MicroBatchShapesOf(job.spec(), preparation.validation_batch_sizes)) {
        shape.classified_parts = parts;
        trainer.WarmUpScoring(shape);
      }
    }
  };
  RETURN_IF_ERROR(DryRunWarmUp(
      job, DryRunRank::kFirst,
      [&] { return std::make_unique<MatMulRecorder>(list); },
      queue_rarer_shapes));
  return list.Take();
}

}  // namespace lockstep
