// CheckOp on the ops of experts, whose kernels trust it for their bounds.
#include "kernels/op_check.h"
#include "tests/support/status_matchers.h"

namespace lockstep {
namespace {

Tensor Shaped(DType dtype, int64_t rows, int64_t cols) {
  static std::byte memory[1 << 16];
  return Tensor::Dense(memory, dtype, rows, cols);
}
Tensor Fp32(int64_t rows, int64_t cols) {
  return Shaped(DType::kF32, rows, cols);
}
Tensor Int32(int64_t rows, int64_t cols) {
  return Shaped(DType::kI32, rows, cols);
}

// `op` passes, and is refused by name after each one of the changes.
template <typename Typed>
void ExpectRefusals(const Typed& op,
                    std::initializer_list<void (*)(Typed&)> changes) {
  EXPECT_OK(CheckOp(op));
  int number = 0;
  for (const auto change : changes) {
    Typed changed = op;
    change(changed);
    EXPECT_TRUE(FailsWith(CheckOp(changed), {std::string(NameOf(op))}))
        << "change " << number;
    ++number;
  }
}

TEST(ExpertRules, BoundTheExpertsAndThePicks) {
  const auto route = [](int64_t experts, int64_t picks) {
    return CheckOp(RouteTokens{.logits = Fp32(2, experts),
                               .probabilities = Fp32(2, experts),
                               .picks = Int32(2, picks),
                               .weights = Fp32(2, picks)});
  };
  EXPECT_OK(route(kMaxExperts, kMaxExpertsPerToken));
  for (const absl::Status& status :
       {route(kMaxExperts + 1, 1), route(64, kMaxExpertsPerToken + 1),
        route(4, 5), route(4, 0)})
    EXPECT_TRUE(FailsWith(status, {"RouteTokens"}));
}

TEST(ExpertRules, WantARowForEachPick) {
  ExpectRefusals(SortPicks{Int32(5, 2), Int32(1, 4), Int32(5, 2), Int32(1, 10)},
                 {+[](SortPicks& op) { op.tokens.cols = 5; },
                  +[](SortPicks& op) { op.rows.cols = 1; }});
  ExpectRefusals(CombineExperts{Fp32(10, 8), Int32(5, 2), {}, {}, Fp32(5, 8)},
                 {+[](CombineExperts& op) { op.in.rows = 5; },
                  +[](CombineExperts& op) { op.weights = Fp32(5, 1); }});
}

TEST(ExpertRules, WantAMatrixForEachGroup) {
  const TensorStack stack = TensorStack::Of(Fp32(4 * 8, 16), 4);
  ExpectRefusals(GroupedMatMul{.ends = Int32(1, 4),
                               .a = Fp32(10, 8),
                               .b = stack,
                               .out = Fp32(10, 16)},
                 {+[](GroupedMatMul& op) { op.b.count = 3; },
                  +[](GroupedMatMul& op) { op.out.rows = 9; },
                  +[](GroupedMatMul& op) { op.bias = Fp32(1, 16); },
                  +[](GroupedMatMul& op) { op.transpose_b = true; }});
  ExpectRefusals(
      GroupedWeightGradient{Int32(1, 4), Fp32(10, 8), Fp32(10, 16), stack},
      {+[](GroupedWeightGradient& op) { op.out.spacing = 7; },
       +[](GroupedWeightGradient& op) { op.b.rows = 9; }});
  ExpectRefusals(
      DequantizeStack{DequantizeStack::Format::kMxfp4, Int32(1, 4),
                      Shaped(DType::kU8, 8, 16), Shaped(DType::kU8, 8, 1),
                      TensorStack::Of(Fp32(8, 32), 4)},
      {+[](DequantizeStack& op) { op.format = DequantizeStack::Format::kNf4; },
       +[](DequantizeStack& op) { op.packed.rows = 2; }});
}

}  // namespace
}  // namespace lockstep
