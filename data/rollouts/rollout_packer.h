#pragma once

#include <span>
#include <vector>

#include "data/batch_packer.h"
#include "data/rollouts/rollout.h"

namespace lockstep {

// Lays a step's rollouts whole into rows, deals the rows to the ranks, and cuts
// them into parts that each fit a batch. The result depends only on its
// arguments, so every rank finds the same.
// Ownership: borrows the rollouts, which must have passed a RolloutChecker.
class RolloutPacker {
 public:
  struct Options {
    int64_t row_length = 0;  // The most.
    RowLengths lengths = RowLengths::kAny;
    int64_t rows_per_part = 1;  // The most, on one rank.
    int workers = 1;
  };

  // For a part's tokens, targets, positions, log-probabilities and advantages.
  static int64_t BytesOfPart(const Options& options) {
    return options.rows_per_part * options.row_length *
           static_cast<int64_t>(3 * sizeof(int32_t) + 2 * sizeof(float));
  }

  RolloutPacker(const Rollouts& rollouts, const Options& options);

  int64_t parts() const {
    return CeilDiv(rows_per_rank(), options_.rows_per_part);
  }
  int64_t trained_tokens() const { return trained_tokens_; }
  int64_t input_tokens() const { return input_tokens_; }

  // The batch points into `memory`, which has BytesOfPart.
  Batch WritePart(int64_t part, int rank, std::byte* memory) const;

 private:
  // Its rollouts' indices.
  using Row = std::vector<int>;

  int64_t rows_per_rank() const {
    return CeilDiv(std::ssize(rows_), options_.workers);
  }
  std::vector<const Row*> RowsOf(int64_t part, int rank) const;
  int64_t ShortestRowLength() const;

  const Rollouts& rollouts_;
  Options options_;
  std::vector<Row> rows_;  // Ranks take them in turn.
  int64_t row_length_ = 0;
  int64_t trained_tokens_ = 0;
  int64_t input_tokens_ = 0;
};

}  // namespace lockstep
