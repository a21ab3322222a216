// attention-speed ENGINE [--toy]
// One attention engine alone, in BF16 on the first GPU: whether it is right,
// and its TFLOP/s beside the built-in engine's. `delta_rule` is linear
// attention.
#include <numeric>

#include "bench/step/delta_rule_speed.h"
#include "bench/step/packed_positions.h"
#include "kernels/cuda/attention/kernels.h"
#include "kernels/cuda/attention/trial.h"

namespace lockstep {
namespace {

struct BenchShape {
  int64_t sequences, length, heads, key_heads, head_size;
  int64_t mean_document;  // 0 for one a sequence.
};

absl::StatusOr<std::string> MeasureShape(
    cuda::CudaDevice& device, const cuda::AttentionCandidate& candidate,
    const BenchShape& shape, int runs) {
  const std::vector<int32_t> positions =
      PackedPositions(shape.sequences, shape.length, shape.mean_document);
  ASSIGN_OR_RETURN(
      const auto trial,
      cuda::AttentionTrial::Create(device, {.positions = positions,
                                            .length = shape.length,
                                            .heads = shape.heads,
                                            .key_heads = shape.key_heads,
                                            .head_size = shape.head_size}));
  ASSIGN_OR_RETURN(const int64_t free_bytes, device.FreeBytes());
  ASSIGN_OR_RETURN(
      const auto engine,
      candidate.create(
          device,
          {.packed_documents =
               shape.mean_document > 0 ? std::ranges::count(positions, 1) : 0,
           .spare_bytes = free_bytes / 2}));
  RETURN_IF_ERROR(trial->Check(*engine));
  ASSIGN_OR_RETURN(const cuda::AttentionTimes builtin,
                   trial->Time(*cuda::CreateBuiltinAttention(), runs));
  ASSIGN_OR_RETURN(const cuda::AttentionTimes times,
                   trial->Time(*engine, runs));
  // As FlashAttention counts: two matmuls forward and five backward, over what
  // the mask leaves.
  const double pairs =
      std::accumulate(positions.begin(), positions.end(),
                      0.5 * static_cast<double>(positions.size()));
  const double teraflops =
      4e-12 * pairs * static_cast<double>(shape.heads * shape.head_size);
  return fmt::format(
      "forward {:.0f} TFLOP/s ({:.2f}x built in), backward {:.0f} ({:.2f}x)",
      teraflops / times.forward_seconds,
      builtin.forward_seconds / times.forward_seconds,
      2.5 * teraflops / times.backward_seconds,
      builtin.backward_seconds / times.backward_seconds);
}

absl::Status MeasureEngine(const std::vector<std::string>& arguments) {
  std::vector<cuda::AttentionCandidate> engines = cuda::AttentionCandidates();
  engines.push_back({.name = cuda::kBuiltinAttention,
                     .create = [](auto& /*device*/, const auto& /*needs*/) {
                       return cuda::CreateBuiltinAttention();
                     }});
  const auto engine =
      std::ranges::find(engines, arguments.empty() ? "" : arguments[0],
                        &cuda::AttentionCandidate::name);
  const bool toy = arguments.size() == 2 && arguments[1] == "--toy";
  const bool is_well_formed = arguments.size() == (toy ? 2 : 1);
  if (is_well_formed && arguments[0] == "delta_rule")
    return MeasureDeltaRule(toy);
  if (engine == engines.end() || !is_well_formed)
    return InvalidArgument(
        "Usage: attention-speed builtin|hopper|hopper_fused|cudnn|delta_rule "
        "[--toy]");
  const std::vector<BenchShape> shapes =
      toy ? std::vector<BenchShape>{{1, 64, 2, 1, 128, 20},
                                    {2, 32, 1, 1, 64, 0}}
          : std::vector<BenchShape>{
                {8, 2048, 12, 2, 128, 1000}, {8, 2048, 12, 2, 128, 0},
                {8, 2048, 12, 2, 128, 120},  {16, 1024, 12, 12, 64, 0},
                {2, 8192, 32, 8, 128, 3000}, {8, 2048, 8, 4, 256, 1000},
                {1, 32768, 32, 8, 128, 0},   {2, 4096, 16, 2, 512, 0}};
  ASSIGN_OR_RETURN(const auto device, cuda::CudaDevice::Open(0));
  absl::Status verdict;
  for (const BenchShape& shape : shapes) {
    // Only the built-in engine has Tensor Cores for these.
    if (shape.head_size > cuda::kMostFlashHeadSize &&
        engine->name != cuda::kBuiltinAttention)
      continue;
    const absl::StatusOr<std::string> result =
        MeasureShape(*device, *engine, shape, toy ? 1 : 20);
    // An engine may decline a GPU or a shape, but not be wrong.
    const bool declined = absl::IsFailedPrecondition(result.status());
    fmt::print("{}: {} x {} tokens, {}/{} heads of {}, {}: {}\n", engine->name,
               shape.sequences, shape.length, shape.heads, shape.key_heads,
               shape.head_size,
               shape.mean_document > 0
                   ? fmt::format("documents of about {}", shape.mean_document)
                   : "whole sequences",
               result.ok() ? *result
                           : (declined ? "declined, " : "FAILED, ") +
                                 MessageOf(result.status()));
    std::fflush(stdout);
    if (!declined) verdict.Update(result.status());
  }
  return verdict;
}

}  // namespace
}  // namespace lockstep

int main(int argc, char** argv) {
  const absl::Status status = lockstep::MeasureEngine({argv + 1, argv + argc});
  if (!status.ok())
    fmt::print(stderr, "error: {}\n", lockstep::MessageOf(status));
  return status.ok() ? 0 : 1;
}
