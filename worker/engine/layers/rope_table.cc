#include "worker/engine/layers/rope_table.h"

#include <algorithm>
#include <cmath>
#include <numbers>
#include <vector>

namespace lockstep {
namespace {

using RopeShape = RopeSpec::Frequencies;

// Under llama3 and YaRN scaling, the share of a frequency that is not divided.
double UndividedShare(const RopeShape& rope, double frequency, int64_t pair,
                      int64_t pairs) {
  constexpr double kTurn = 2 * std::numbers::pi;
  if (!rope.has_yarn()) {
    const double turns = rope.original_positions() * frequency / kTurn;
    return (turns - rope.low_frequency_factor()) /
           (rope.high_frequency_factor() - rope.low_frequency_factor());
  }
  const auto pair_that_turns = [&](double turns) {
    return static_cast<double>(pairs) *
           std::log(rope.original_positions() / (turns * kTurn)) /
           std::log(rope.theta());
  };
  double first = pair_that_turns(rope.yarn().fast_turns());
  double last = pair_that_turns(rope.yarn().slow_turns());
  if (rope.yarn().rounds()) {
    first = std::floor(first);
    last = std::ceil(last);
  }
  first = std::max(first, 0.0);
  last = std::min(last, static_cast<double>(2 * pairs - 1));
  return 1 - (static_cast<double>(pair) - first) /
                 (first == last ? 1e-3 : last - first);
}

double Frequency(const RopeShape& rope, int pair, int64_t pairs,
                 int64_t length) {
  if (pair >= pairs - rope.still_pairs()) return 0;
  const double plain = std::pow(
      rope.theta(), -static_cast<double>(pair) / static_cast<double>(pairs));
  if (rope.original_positions() == 0) return plain / rope.factor();
  if (!rope.short_factors().empty())
    return plain / (length > rope.original_positions()
                        ? rope.long_factors(pair)
                        : rope.short_factors(pair));
  const double kept =
      std::clamp(UndividedShare(rope, plain, pair, pairs), 0.0, 1.0);
  return kept * plain + (1 - kept) * plain / rope.factor();
}

// For documents as long as the table.
absl::Status UploadRotations(const RopeShape& rope, const Tensor& table,
                             Stream& stream) {
  // A table of millions of positions would take gigabytes of the host's memory.
  constexpr int64_t kRowsAtOnce = 16384;
  const int64_t pairs = table.cols / 2;
  const double radius =
      rope.has_attention_factor() ? rope.attention_factor() : 1;
  std::vector<float> frequencies(pairs);
  for (int pair = 0; pair < pairs; ++pair)
    frequencies[pair] =
        static_cast<float>(Frequency(rope, pair, pairs, table.rows));
  for (int64_t i = 0; i < CeilDiv(table.rows, kRowsAtOnce); ++i) {
    const Range positions = Block(table.rows, kRowsAtOnce, i);
    const Tensor part = table.Rows(positions);
    std::vector<std::byte> host(part.bytes());
    for (int64_t row = 0; row < part.rows; ++row) {
      for (int64_t pair = 0; pair < pairs; ++pair) {
        // Rounded to FP32, as the models were trained.
        const double angle =
            static_cast<float>(positions.begin + row) * frequencies[pair];
        const int64_t at = row * table.cols + pair;
        StoreElement(host.data(), table.dtype, at, radius * std::cos(angle));
        StoreElement(host.data(), table.dtype, at + pairs,
                     radius * std::sin(angle));
      }
    }
    stream.Copy(host.data(), part.data, part.bytes());
    RETURN_IF_ERROR(stream.Synchronize());
  }
  return absl::OkStatus();
}

}  // namespace

absl::Status UploadRopeTable(const RopeSpec::Frequencies& rope,
                             const Tensor& table, int64_t short_positions,
                             Stream& stream) {
  const int64_t first_short = table.rows - short_positions;
  if (short_positions > 0)
    RETURN_IF_ERROR(
        UploadRotations(rope, table.Rows({first_short, table.rows}), stream));
  return UploadRotations(rope, table.Rows({0, first_short}), stream);
}

void FindRopeRows(const MemoryPlan& plan, std::span<const int32_t> positions,
                  int32_t* rows) {
  const auto first_short = static_cast<int32_t>(plan.rope_tables.front().rows -
                                                plan.short_rope_positions);
  int32_t first = 0;
  for (int64_t i = std::ssize(positions) - 1; i >= 0; --i) {
    const bool ends_document =
        i + 1 == std::ssize(positions) || positions[i + 1] == 0;
    if (ends_document)
      first = positions[i] < plan.short_rope_positions ? first_short : 0;
    rows[i] = first + positions[i];
  }
}

void FindRopeRows(const MemoryPlan& plan, const Batch& batch,
                  const SequencePart& part, int32_t* rows) {
  const std::span positions(batch.data.positions,
                            batch.sequences * part.whole_length);
  part.TakeFilled([&](int32_t* all) { FindRopeRows(plan, positions, all); },
                  batch.sequences, rows);
}

}  // namespace lockstep
