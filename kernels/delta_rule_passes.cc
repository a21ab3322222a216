#include "kernels/delta_rule_passes.h"

#include <algorithm>

namespace lockstep {
namespace {

class PassCutter {
 public:
  explicit PassCutter(const DeltaRuleShape& shape)
      : shape_(shape),
        span_(RoundUp(std::min(shape.sequence_length, kDeltaPassTokens),
                      kDeltaChunk)),
        sequences_(shape.tokens / shape.sequence_length),
        at_once_(std::min(sequences_, kDeltaPassTokens / span_)) {}

  int64_t batches() const { return CeilDiv(sequences_, at_once_); }
  int64_t spans() const {
    return CeilDiv(shape_.sequence_length, kDeltaPassTokens);
  }

  // Of all value heads, in a pass. Fewer or shorter sequences never have more.
  int64_t most_chunks() const {
    return std::min(sequences_ * span_, kDeltaPassTokens) / kDeltaChunk *
           shape_.value_heads;
  }

  // Only a sequence of several spans keeps states between its passes.
  int64_t FloatsOfStates(int64_t count) const {
    return spans() == 1 ? 0
                        : count * shape_.value_heads * shape_.key_size *
                              shape_.value_size;
  }

  DeltaPass Pass(DeltaPass::Goal goal, int64_t batch, int64_t span,
                 float* scratch) const {
    const Range sequences = Block(sequences_, at_once_, batch);
    const Range tokens = Block(sequences.size() * shape_.sequence_length,
                               kDeltaPassTokens, span);
    return {.goal = goal,
            .tokens = tokens.Shifted(sequences.begin * shape_.sequence_length),
            .sequences = sequences.size(),
            .scratch = scratch};
  }

 private:
  DeltaRuleShape shape_;
  int64_t span_;
  int64_t sequences_;
  int64_t at_once_;
};

}  // namespace

int64_t DeltaRuleShape::ForwardWorkspace() const {
  const PassCutter cutter(*this);
  return cutter.FloatsOfStates(1) + cutter.most_chunks() * kDeltaChunkFloats;
}

int64_t DeltaRuleShape::BackwardWorkspace() const {
  const int64_t state = key_size * value_size;
  const int64_t on_cpu = 2 * state;
  const int64_t on_tensor_cores =
      kDeltaChunkFloats + state + kDeltaChunk * value_size;
  const int64_t as_recurrence =
      state + value_size + 2 * (key_size + value_size) * kDeltaChunk;
  const PassCutter cutter(*this);
  return cutter.FloatsOfStates(cutter.spans()) +
         cutter.most_chunks() *
             std::max({on_cpu, on_tensor_cores, as_recurrence});
}

std::vector<DeltaPass> PassesOf(const DeltaRuleForward& op) {
  const PassCutter cutter(op.shape());
  auto* const kept = op.state.As<float>();
  auto* const between = op.workspace.As<float>();
  std::vector<DeltaPass> passes;
  for (int64_t batch = 0; batch < cutter.batches(); ++batch) {
    for (int64_t span = 0; span < cutter.spans(); ++span) {
      DeltaPass& pass = passes.emplace_back(
          cutter.Pass(DeltaPass::Goal::kResults, batch, span,
                      between + cutter.FloatsOfStates(1)));
      pass.state = span == 0 ? kept : between;
      pass.final_state = span + 1 == cutter.spans() ? kept : between;
    }
  }
  return passes;
}

// The workspace starts with the states' gradient, and then has the state before
// each span but the first.
std::vector<DeltaPass> PassesOf(const DeltaRuleBackward& op) {
  const PassCutter cutter(op.forward.shape());
  auto* const d_state = op.workspace.As<float>();
  const auto before = [&](int64_t span) {
    return span == 0 ? nullptr : d_state + cutter.FloatsOfStates(span);
  };
  float* const scratch = d_state + cutter.FloatsOfStates(cutter.spans());
  const int64_t last = cutter.spans() - 1;
  std::vector<DeltaPass> passes;
  for (int64_t batch = 0; batch < cutter.batches(); ++batch) {
    for (int64_t span = 0; span < last; ++span) {
      DeltaPass& pass = passes.emplace_back(
          cutter.Pass(DeltaPass::Goal::kFinalState, batch, span, scratch));
      pass.state = before(span);
      pass.final_state = before(span + 1);
    }
    for (int64_t span = last; span >= 0; --span) {
      DeltaPass& pass = passes.emplace_back(
          cutter.Pass(DeltaPass::Goal::kGradients, batch, span, scratch));
      pass.state = before(span);
      pass.d_final_state = span == last ? nullptr : d_state;
      pass.d_state = span == 0 ? nullptr : d_state;
    }
  }
  return passes;
}

}  // namespace lockstep
