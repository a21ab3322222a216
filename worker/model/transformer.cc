#include "worker/model/transformer.h"

#include "worker/model/layer_kinds.h"
#include "worker/model/rope_table.h"

namespace lockstep {
namespace {

// Where the statistics of the heads in `columns` are kept.
Range StatsOf(Range columns, int64_t head_size) {
  return {2 * columns.begin / head_size, 2 * columns.end / head_size};
}

}  // namespace

absl::StatusOr<Transformer> Transformer::Create(const v1::ModelShape& shape,
                                                const ParameterLayout& layout,
                                                const Workload& work,
                                                const Arena& arena,
                                                WeightAccess& weights,
                                                Stream& stream) {
  Transformer model(shape, layout, work, arena, weights, stream);
  if (shape.has_rope())
    RETURN_IF_ERROR(
        UploadRopeTable(shape.rope(), model.memory_.rope_table, stream));
  return model;
}

Transformer::Transformer(const v1::ModelShape& shape,
                         const ParameterLayout& layout, const Workload& work,
                         const Arena& arena, WeightAccess& weights,
                         Stream& stream)
    : shape_(shape),
      columns_(shape),
      recompute_(work.recompute),
      keeps_activated_(work.keeps_mlp_activations()),
      weights_(weights),
      stream_(stream),
      memory_(arena, shape.layers()),
      tokens_(layout.Find("tokens.weight")),
      positions_(layout.Find("positions.weight")) {
  const auto find = [&](const std::string& name) {
    return Layer{layout.Find(name + ".weight"), layout.Find(name + ".bias")};
  };
  for (int i = 0; i < shape.layers(); ++i) {
    const std::string block = BlockPrefix(i);
    layers_.push_back({.attention_norm = find(block + "attention_norm"),
                       .qkv = find(block + "qkv"),
                       .q_norm = find(block + "q_norm"),
                       .k_norm = find(block + "k_norm"),
                       .attention_out = find(block + "attention_out"),
                       .mlp_norm = find(block + "mlp_norm"),
                       .mlp_in = find(block + "mlp_in"),
                       .mlp_out = find(block + "mlp_out")});
  }
  final_norm_ = find("final_norm");
  head_ = find(shape.tied_head() ? "tokens" : "head");
}

void Transformer::Forward(const MicroBatch& batch) {
  batch_ = batch;
  stream_.BeginPhase("forward");
  stream_.Run(EmbeddingForward{.tokens = batch.tokens,
                               .positions = batch.positions,
                               .token_table = Weight(tokens_),
                               .position_table = Weight(positions_),
                               .out = Live(memory_.blocks.front().input)});
  for (int i = 0; i < shape_.layers(); ++i) {
    ForwardBlock(i, /*pending=*/i > 0);
    Linear(layers_[i].mlp_out, Live(memory_.blocks[i].activated),
           Live(memory_.branch));
  }
  Norm(final_norm_, {.x = Live(memory_.blocks.back().middle),
                     .addend = Live(memory_.branch),
                     .sum = Live(memory_.final_input),
                     .out = Live(memory_.final_normed),
                     .stats = Live(memory_.final_stats)});
}

// Stops before the last product, whose result backward does not need.
void Transformer::ForwardBlock(int block, bool pending) {
  const BlockLayers& layers = layers_[block];
  const BlockActivations& a = memory_.blocks[block];
  const Tensor branch = Live(memory_.branch);
  NormForward first{.x = Live(a.input),
                    .out = Live(a.attention_input),
                    .stats = Live(a.attention_stats)};
  if (pending) {
    first.x = Live(memory_.blocks[block - 1].middle);
    first.addend = branch;
    first.sum = Live(a.input);
  }
  Norm(layers.attention_norm, first);
  Linear(layers.qkv, Live(a.attention_input), Live(a.qkv));
  if (shape_.qk_norm()) {
    for (const auto& [layer, cols] :
         {std::pair{layers.q_norm, columns_.q}, {layers.k_norm, columns_.k}}) {
      Norm(layer,
           {.x = Live(a.qkv).Cols(cols),
            .out = Live(a.normed_qk).Cols(cols),
            .stats = Live(a.qk_stats).Cols(StatsOf(cols, shape_.head_size()))});
    }
  }
  Rotate(shape_.qk_norm() ? a.normed_qk : a.qkv, /*inverse=*/false);
  stream_.Run(AttentionOf(block));
  Linear(layers.attention_out, Live(a.attended), branch);

  Norm(layers.mlp_norm, {.x = Live(a.input),
                         .addend = branch,
                         .sum = Live(a.middle),
                         .out = Live(a.mlp_input),
                         .stats = Live(a.mlp_stats)});
  Linear(layers.mlp_in, Live(a.mlp_input), Live(a.hidden));
  stream_.Run(ActivationForward{ActivationOf(shape_), Live(a.hidden),
                                Live(a.activated)});
}

AttentionForward Transformer::AttentionOf(int block) const {
  const BlockActivations& a = memory_.blocks[block];
  const Tensor qk = Live(shape_.qk_norm() ? a.normed_qk : a.qkv);
  return {.q = qk.Cols(columns_.q),
          .k = qk.Cols(columns_.k),
          .v = Live(a.qkv).Cols(columns_.v),
          .positions = batch_.positions,
          .sequence_length = batch_.sequence_length,
          .head_size = shape_.head_size(),
          .window = shape_.windows(block),
          .out = Live(a.attended),
          .log_sum_exp = Live(a.log_sum_exp),
          .scale = UsualAttentionScale(shape_.head_size())};
}

void Transformer::Rotate(const Tensor& qkv, bool inverse) {
  if (!shape_.has_rope()) return;
  stream_.Run(Rope{.x = Live(qkv).Cols({0, columns_.k.end}),
                   .positions = batch_.positions,
                   .table = memory_.rope_table,
                   .inverse = inverse});
}

Tensor Transformer::Logits(int64_t token) {
  const Tensor logits = memory_.logits.Rows({0, 1});
  Linear(head_, memory_.final_normed.Rows({token, token + 1}), logits);
  return logits;
}

void Transformer::Score(double* loss_sum) {
  Classify(loss_sum, nullptr, nullptr);
}

// A chunk of tokens at a time, forward and then straight back, so that the
// logits of the whole batch never exist together.
void Transformer::Classify(double* loss_sum, const StepInputs* inputs,
                           const UpdateState* state) {
  stream_.BeginPhase("classifier");
  const int64_t tokens = batch_.tokens.cols;
  const int64_t chunks = CeilDiv(tokens, memory_.logits.rows);
  for (int64_t i = 0; i < chunks; ++i) {
    const Range chunk = EvenPart(tokens, chunks, i);
    const Tensor in = memory_.final_normed.Rows(chunk);
    const Tensor logits = memory_.logits.Rows({0, chunk.size()});
    Linear(head_, in, logits);
    stream_.Run(CrossEntropy{.logits = logits,
                             .vocab_size = shape_.vocab_size(),
                             .targets = batch_.targets.Cols(chunk),
                             .losses = memory_.losses.Cols(chunk),
                             .inputs = inputs,
                             .state = state});
    if (inputs == nullptr) continue;
    BackwardWeights(head_, in, logits);
    if (i + 1 == chunks && !shape_.tied_head())
      gradients_->Finished(*head_.weight);
    BackwardInput(head_, logits, memory_.d_normed.Rows(chunk));
  }
  stream_.Run(Sum{.in = memory_.losses.Cols({0, tokens}), .total = loss_sum});
}

void Transformer::Backward(double* loss_sum, const StepInputs* inputs,
                           const UpdateState* state,
                           GradientAccess& gradients) {
  gradients_ = &gradients;
  Classify(loss_sum, inputs, state);
  stream_.BeginPhase("backward");
  stream_.Run(Zero{Live(memory_.d_residual)});
  BackwardNorm(final_norm_, {.x = Live(memory_.final_input),
                             .stats = Live(memory_.final_stats),
                             .d_out = Live(memory_.d_normed),
                             .d_residual = Live(memory_.d_residual),
                             .d_x = Live(memory_.d_branch)});
  for (int i = shape_.layers() - 1; i >= 0; --i) {
    // The last block's activations are still in the shared buffers.
    if (recompute_ && i + 1 < shape_.layers())
      ForwardBlock(i, /*pending=*/false);
    BackwardBlock(i);
  }
  stream_.Run(EmbeddingBackward{.tokens = batch_.tokens,
                                .positions = batch_.positions,
                                .d_out = Live(memory_.d_residual),
                                .d_token_table = Gradient(tokens_),
                                .d_position_table = Gradient(positions_),
                                .padding_token = shape_.has_padding_token()
                                                     ? shape_.padding_token()
                                                     : -1});
  gradients.Finished(*tokens_);
  gradients_ = nullptr;
}

void Transformer::BackwardBlock(int block) {
  const BlockLayers& layers = layers_[block];
  const BlockActivations& a = memory_.blocks[block];
  const Tensor d_branch = Live(memory_.d_branch);
  const Tensor d_normed = Live(memory_.d_normed);
  // The weights' gradient first, so that it travels beside the input's.
  const auto linear = [&](const Layer& layer, const Tensor& in,
                          const Tensor& d_out, const Tensor& d_in) {
    BackwardWeights(layer, Live(in), Live(d_out));
    gradients_->Finished(*layer.weight);
    BackwardInput(layer, Live(d_out), Live(d_in));
  };
  const auto norm = [&](const Layer& layer, const Tensor& x,
                        const Tensor& stats) {
    BackwardNorm(layer, {.x = Live(x),
                         .stats = Live(stats),
                         .d_out = d_normed,
                         .d_residual = Live(memory_.d_residual),
                         .d_x = d_branch});
  };

  const Tensor d_activated = Live(memory_.d_activated);
  BackwardInput(layers.mlp_out, d_branch, d_activated);
  // `hidden` becomes its own gradient.
  stream_.Run(
      ActivationBackward{.kind = ActivationOf(shape_),
                         .in = Live(a.hidden),
                         .d_out = d_activated,
                         .d_in = Live(a.hidden),
                         .out = keeps_activated_ ? Tensor() : d_activated});
  BackwardWeights(layers.mlp_out,
                  keeps_activated_ ? Live(a.activated) : d_activated, d_branch);
  gradients_->Finished(*layers.mlp_out.weight);
  linear(layers.mlp_in, a.mlp_input, a.hidden, d_normed);
  norm(layers.mlp_norm, a.middle, a.mlp_stats);

  linear(layers.attention_out, a.attended, d_branch, memory_.d_attended);
  BackwardAttention(block);
  linear(layers.qkv, a.attention_input, memory_.d_qkv, d_normed);
  norm(layers.attention_norm, a.input, a.attention_stats);
}

// From d_attended to d_qkv.
void Transformer::BackwardAttention(int block) {
  const BlockLayers& layers = layers_[block];
  const BlockActivations& a = memory_.blocks[block];
  const Tensor d_qkv = Live(memory_.d_qkv);
  stream_.Run(
      AttentionBackward{.forward = AttentionOf(block),
                        .d_out = Live(memory_.d_attended),
                        .d_q = d_qkv.Cols(columns_.q),
                        .d_k = d_qkv.Cols(columns_.k),
                        .d_v = d_qkv.Cols(columns_.v),
                        .workspace = Live(memory_.attention_workspace)});
  Rotate(d_qkv, /*inverse=*/true);
  if (!shape_.qk_norm()) return;
  for (const auto& [layer, cols] :
       {std::pair{layers.q_norm, columns_.q}, {layers.k_norm, columns_.k}}) {
    BackwardNorm(
        layer,
        {.x = Live(a.qkv).Cols(cols),
         .stats = Live(a.qk_stats).Cols(StatsOf(cols, shape_.head_size())),
         .d_out = d_qkv.Cols(cols),
         .d_x = d_qkv.Cols(cols)});
  }
}

void Transformer::Linear(const Layer& layer, const Tensor& in,
                         const Tensor& out) {
  stream_.Run(MatMul{.a = in,
                     .b = Weight(layer.weight),
                     .transpose_b = true,
                     .bias = Weight(layer.bias),
                     .out = out});
}

void Transformer::BackwardInput(const Layer& layer, const Tensor& d_out,
                                const Tensor& d_in) {
  stream_.Run(MatMul{.a = d_out, .b = Weight(layer.weight), .out = d_in});
}

void Transformer::BackwardWeights(const Layer& layer, const Tensor& in,
                                  const Tensor& d_out) {
  stream_.Run(MatMul{.a = d_out,
                     .b = in,
                     .transpose_a = true,
                     .out = Gradient(layer.weight),
                     .accumulate = !gradients_->TakeStale(*layer.weight)});
  if (layer.bias != nullptr) stream_.Run(AddRows{d_out, Gradient(layer.bias)});
}

void Transformer::Norm(const Layer& layer, NormForward op) {
  op.kind = NormKindOf(shape_);
  op.epsilon = shape_.norm_epsilon();
  op.weight = Weight(layer.weight);
  op.bias = Weight(layer.bias);
  stream_.Run(op);
}

void Transformer::BackwardNorm(const Layer& layer, NormBackward op) {
  op.kind = NormKindOf(shape_);
  op.weight = Weight(layer.weight);
  op.d_weight = Gradient(layer.weight);
  op.d_bias = Gradient(layer.bias);
  stream_.Run(op);
}

Tensor Transformer::Weight(const Parameter* parameter) {
  return parameter == nullptr ? Tensor() : weights_.Weight(*parameter);
}

Tensor Transformer::Gradient(const Parameter* parameter) {
  return parameter == nullptr ? Tensor() : gradients_->Gradient(*parameter);
}

}  // namespace lockstep
