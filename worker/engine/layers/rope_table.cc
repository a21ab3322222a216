#include "worker/engine/layers/rope_table.h"

#include <algorithm>
#include <cmath>
#include <numbers>
#include <vector>

namespace lockstep {
namespace {

double Frequency(const v1::ModelShape::Rope& rope, int64_t pair,
                 int64_t pairs) {
  const double plain = std::pow(
      rope.theta(), -static_cast<double>(pair) / static_cast<double>(pairs));
  if (rope.original_positions() == 0) return plain / rope.factor();
  const double turns =
      rope.original_positions() * plain / (2 * std::numbers::pi);
  const double kept = std::clamp(
      (turns - rope.low_frequency_factor()) /
          (rope.high_frequency_factor() - rope.low_frequency_factor()),
      0.0, 1.0);
  return kept * plain + (1 - kept) * plain / rope.factor();
}

}  // namespace

absl::Status UploadRopeTable(const v1::ModelShape::Rope& rope,
                             const Tensor& table, Stream& stream) {
  const int64_t pairs = table.cols / 2;
  std::vector<std::byte> host(table.bytes());
  for (int64_t pair = 0; pair < pairs; ++pair) {
    const auto frequency = static_cast<float>(Frequency(rope, pair, pairs));
    for (int64_t position = 0; position < table.rows; ++position) {
      // Rounded to FP32, as the models were trained.
      const double angle = static_cast<float>(position) * frequency;
      StoreElement(host.data(), table.dtype, position * table.cols + pair,
                   std::cos(angle));
      StoreElement(host.data(), table.dtype,
                   position * table.cols + pairs + pair, std::sin(angle));
    }
  }
  stream.Copy(host.data(), table.data, table.bytes());
  return stream.Synchronize();
}

}  // namespace lockstep
