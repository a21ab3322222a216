#include "worker/engine/op_cost.h"

#include <algorithm>

#include "kernels/unfused.h"

namespace lockstep {
namespace {

double BytesOf(std::initializer_list<Tensor> tensors) {
  double bytes = 0;
  for (const Tensor& t : tensors)
    bytes += t.present() ? static_cast<double>(t.bytes()) : 0;
  return bytes;
}

// A tensor that is both read and written is named twice.
struct LeastWork {
  OpCost operator()(const Zero& op) const { return Moving({op.out}); }
  OpCost operator()(const Convert& op) const { return Moving({op.in, op.out}); }
  OpCost operator()(const MatMul& op) const {
    using Epilogue = MatMul::Epilogue;
    const bool replaces_aux =
        op.epilogue >= Epilogue::kGatedGradient && !op.fp8.present();
    OpCost cost = Moving(
        {op.a, op.b,
         op.epilogue == Epilogue::kGatedGradient ? Tensor() : op.out,
         op.accumulate ? op.out : op.addend, op.aux,
         replaces_aux ? op.aux : Tensor(), op.fp8.out, op.fp8.transposed});
    if (op.is_gated()) {
      RunUnfused(op, [&]<typename Part>(const Part& part) {
        if constexpr (!std::is_same_v<Part, MatMul>)
          cost.unfused_bytes = (*this)(part).bytes;
      });
    }
    cost.flops = 2.0 * static_cast<double>(op.a.size()) *
                 static_cast<double>(op.out.cols);
    cost.in_fp8 = IsFp8(op.a.dtype);
    return cost;
  }
  OpCost operator()(const GatherRows& op) const {
    return Moving({op.out, op.out});
  }
  OpCost operator()(const QuantizeFp8& op) const {
    return Moving({op.in, op.d_out, op.out, op.transposed});
  }
  OpCost operator()(const UpdateFp8Scalings& op) const {
    return Moving({op.all});
  }
  OpCost operator()(const PreferenceLoss& op) const {
    return Moving({op.token_losses, op.token_weights});
  }
  OpCost operator()(const AddRows& op) const {
    return Moving({op.in, op.out, op.out});
  }
  OpCost operator()(const DequantizeNf4& op) const {
    return Moving({op.packed, op.scales, op.out});
  }
  OpCost operator()(const EmbeddingForward& op) const {
    return Moving({op.token_table.Rows({0, op.out.rows}), op.out});
  }
  OpCost operator()(const EmbeddingBackward& op) const {
    return Moving({op.d_out, op.d_out, op.d_out});
  }
  OpCost operator()(const NormForward& op) const {
    return Moving({op.x, op.addend, op.sum, op.only_fp8 ? Tensor() : op.out,
                   op.fp8.out, op.fp8.transposed});
  }
  OpCost operator()(const NormBackward& op) const {
    return Moving({op.x, op.d_out, op.accumulate ? op.d_x : op.d_residual,
                   op.d_residual, op.only_fp8 ? Tensor() : op.d_x, op.fp8.out,
                   op.fp8.transposed});
  }
  OpCost operator()(const ActivationForward& op) const {
    return Moving({op.in, op.out});
  }
  OpCost operator()(const ActivationBackward& op) const {
    return Moving({op.in, op.d_out, op.d_in, op.out});
  }
  OpCost operator()(const Rope& op) const { return Moving({op.x, op.x}); }
  OpCost operator()(const AttentionForward& op) const {
    OpCost cost =
        Moving({op.q, op.k, op.v, op.out, op.fp8.out, op.fp8.transposed});
    const auto length = static_cast<double>(op.sequence_length);
    const double window = op.window > 0
                              ? std::min(length, static_cast<double>(op.window))
                              : length;
    // The mask leaves a band of the scores, or without a window a triangle.
    const double keys_a_query = window - window * window / (2 * length);
    cost.flops = 4 * static_cast<double>(op.q.size()) * keys_a_query;
    return cost;
  }
  OpCost operator()(const AttentionBackward& op) const {
    const OpCost forward = (*this)(op.forward);
    // Four matmuls for the forward pass's two, and the scores again.
    return {.bytes = 2 * forward.bytes,
            .flops = 2.5 * forward.flops,
            .repeated_flops = 0.5 * forward.flops};
  }
  OpCost operator()(const DecodeAttention& op) const {
    const Range seen{op.KeysOf(0).begin, op.k.rows};
    OpCost cost = Moving({op.q, op.k.Rows(seen), op.v.Rows(seen), op.out});
    for (int64_t query = 0; query < op.q.rows; ++query)
      cost.flops +=
          4 * static_cast<double>(op.q.cols * op.KeysOf(query).size());
    return cost;
  }
  OpCost operator()(const CrossEntropy& op) const {
    return Moving({op.logits, op.inputs != nullptr ? op.logits : Tensor()});
  }
  OpCost operator()(const DistillationLoss& op) const {
    return Moving({op.logits, op.teacher_logits,
                   op.inputs != nullptr ? op.logits : Tensor()});
  }
  OpCost operator()(const Sum& op) const { return Moving({op.in}); }
  OpCost operator()(const PlanUpdate& /*op*/) const { return {}; }
  OpCost operator()(const AdamW& op) const {
    return {.bytes = 7 * BytesOf({op.master}) +
                     (op.weights.data != op.master.data ? BytesOf({op.weights})
                                                        : 0)};
  }
  OpCost operator()(const ApplySinks& op) const {
    return Moving({op.out, op.out});
  }
  OpCost operator()(const SinkGradient& op) const {
    return Moving({op.forward.out, op.d_out});
  }
  OpCost operator()(const RouteTokens& op) const {
    return Moving({op.logits, op.probabilities});
  }
  OpCost operator()(const RouteTokensBackward& op) const {
    return Moving({op.forward.probabilities, op.d_probabilities, op.d_logits});
  }
  OpCost operator()(const ScalePicks& op) const {
    return Moving({op.picks, op.weights, op.out});
  }
  OpCost operator()(const ScalePicksBackward& op) const {
    return Moving({op.forward.picks, op.d_weights, op.d_weights});
  }
  OpCost operator()(const SortPicks& op) const {
    return Moving({op.picks, op.rows, op.tokens});
  }
  OpCost operator()(const CombineExperts& op) const {
    return Moving({op.in, op.addend, op.out});
  }
  OpCost operator()(const CombineExpertsBackward& op) const {
    return Moving({op.in, op.d_out, op.d_in});
  }
  OpCost operator()(const TallyRouting& op) const {
    return Moving({op.probabilities, op.probability_sums, op.probability_sums});
  }
  OpCost operator()(const BalanceLoss& op) const {
    return Moving({op.pick_counts, op.probability_sums, op.d_probabilities});
  }
  OpCost operator()(const GroupedMatMul& op) const {
    OpCost cost = (*this)(op.ForGroup(0, {0, op.a.rows}));
    cost.bytes += BytesOf({op.b.first}) *
                  static_cast<double>(std::min(op.b.count, op.a.rows) - 1);
    return cost;
  }
  OpCost operator()(const GroupedWeightGradient& op) const {
    OpCost cost = (*this)(op.ForGroup(0, {0, op.a.rows}));
    cost.bytes += BytesOf({op.out.first}) * (op.accumulate ? 2 : 1) *
                  static_cast<double>(op.out.count - 1);
    return cost;
  }
  OpCost operator()(const GroupedAddRows& op) const {
    return Moving({op.in, op.out, op.out});
  }
  OpCost operator()(const CopyStack& op) const {
    return {.bytes = BytesOf({op.in.first, op.out.first}) *
                     static_cast<double>(op.out.count)};
  }
  OpCost operator()(const DequantizeStack& op) const {
    return {.bytes =
                BytesOf({op.packed, op.scales}) +
                BytesOf({op.out.first}) * static_cast<double>(op.out.count)};
  }
  OpCost operator()(const LoraProjection& op) const {
    return {.bytes = BytesOf({op.x, op.u}), .flops = FlopsOf(op.masks, op.x)};
  }
  OpCost operator()(const LoraWeightGradient& op) const {
    return {.bytes = BytesOf({op.x, op.d_u}), .flops = FlopsOf(op.masks, op.x)};
  }
  OpCost operator()(const LoraInputGradient& op) const {
    return {.bytes = BytesOf({op.d_u, op.d_x, op.d_x}),
            .flops = FlopsOf(op.masks, op.d_x)};
  }
  OpCost operator()(const ConvolutionForward& op) const {
    return Moving({op.in, op.out});
  }
  OpCost operator()(const ConvolutionBackward& op) const {
    return Moving({op.forward.in, op.d_out, op.d_in});
  }
  OpCost operator()(const DeltaGatesForward& op) const {
    return Moving({op.a, op.b, op.log_decay, op.beta});
  }
  OpCost operator()(const DeltaGatesBackward& op) const {
    return Moving({op.forward.a, op.forward.b, op.d_log_decay, op.d_beta,
                   op.d_a, op.d_b});
  }
  OpCost operator()(const DeltaRuleForward& op) const {
    OpCost cost = Moving({op.q, op.k, op.v, op.log_decay, op.beta, op.out});
    // A token reads the state by its key and its query, and updates it.
    cost.flops = 6 * static_cast<double>(op.v.size() * op.key_size);
    return cost;
  }
  OpCost operator()(const DeltaRuleBackward& op) const {
    const DeltaRuleForward& in = op.forward;
    OpCost cost = Moving({in.q, in.k, in.v, in.log_decay, in.beta, op.d_out,
                          op.d_q, op.d_k, op.d_v, op.d_log_decay, op.d_beta});
    const double forward = (*this)(in).flops;
    cost.repeated_flops = forward * 2 / 3;  // The states, but not the results.
    cost.flops = 2 * forward + cost.repeated_flops;
    return cost;
  }
  OpCost operator()(const GateForward& op) const {
    return Moving({op.x, op.gate, op.addend, op.out});
  }
  OpCost operator()(const GateBackward& op) const {
    return Moving({op.x, op.gate, op.d_out, op.d_x, op.d_gate});
  }

  static double FlopsOf(const DropoutMasks& masks, const Tensor& x) {
    return 2.0 * static_cast<double>(x.size() * masks.ranks());
  }
  static OpCost Moving(std::initializer_list<Tensor> tensors) {
    return {.bytes = BytesOf(tensors)};
  }
};

}  // namespace

OpCost LeastWorkOf(const Op& op) { return std::visit(LeastWork(), op); }

}  // namespace lockstep
