#include "model/description.h"

#include <algorithm>

namespace lockstep {
namespace {

void DeclareResidualBuffers(ModelDescription& model, Declarer& declarer) {
  constexpr TokenBuffer::Type kResidual = TokenBuffer::Type::kResidual;
  const int64_t width = declarer.width();
  int64_t lora_cols = 0;
  bool changes_results = false;
  for (const TransformerBlock& block : model.blocks) {
    for (const Branch& branch : block) {
      lora_cols =
          std::max(lora_cols, branch.linear_layers().back()->weight->lora_cols);
      changes_results |= !branch.is_added_as_is();
    }
  }
  model.branch =
      declarer.Scratch({.name = "branch",
                        .cols = width,
                        .phases = TokenBuffer::kOutsideMixerBackward});
  model.final_input =
      declarer.Scratch({.name = "final_input",
                        .type = kResidual,
                        .cols = width,
                        .phases = TokenBuffer::kOutsideMixerBackward});
  model.final_normed = declarer.Scratch(
      {.name = "final_normed", .cols = width, .phases = TokenBuffer::kHead});
  model.d_residual = declarer.ForBackward(
      {.name = "d_residual", .type = kResidual, .cols = width});
  model.d_branch = declarer.ForBackward(
      {.name = "d_branch", .cols = width, .lora_cols = lora_cols});
  if (changes_results)
    model.d_result = declarer.ForBackward(
        {.name = "d_result", .cols = width, .lora_cols = lora_cols});
  model.d_normed = declarer.ForBackward(
      {.name = "d_normed",
       .cols = width,
       .phases = TokenBuffer::kHead | TokenBuffer::kTileBackward |
                 TokenBuffer::kInputBackward});
}

// For the layers of tokenwise branches, or for the others. Buffers of one name
// share memory, so either's ids serve all layers.
void DeclareFp8Buffers(ModelDescription& model, bool tokenwise,
                       Declarer& declarer) {
  constexpr TokenBuffer::Type kFp8 = TokenBuffer::Type::kFp8;
  int64_t widest_operand = 0;
  int64_t longest_side = 0;
  for (const LinearLayer* layer : model.Fp8Layers()) {
    const Parameter& weight = *layer->weight;
    if ((weight.tokenwise_branch >= 0) != tokenwise) continue;
    widest_operand = std::max(
        {widest_operand, layer->fp8_input_room.present() ? 0 : weight.cols,
         layer->fp8_gradient_room.present() ? 0 : weight.rows});
    longest_side = std::max({longest_side, weight.rows, weight.cols});
  }
  declarer.inventory().SetTokenwiseBranch(tokenwise ? 0 : -1);
  model.fp8_operand = declarer.Scratch(
      {.name = "fp8_operand", .type = kFp8, .cols = widest_operand});
  model.fp8_transposed_gradient = declarer.ForBackward(
      {.name = "fp8_transposed_gradient", .type = kFp8, .cols = longest_side});
}

int FirstBackwardBlockOf(const ModelDescription& model) {
  int first = model.embedding.Trains() ? 0 : model.block_count();
  for (const Parameter& parameter : model.parameters()) {
    if (parameter.storage == Storage::kTrainable && parameter.block >= 0)
      first = std::min(first, parameter.block);
  }
  return first;
}

}  // namespace

ModelDescription::ModelDescription(const v1::ModelShape& model_shape,
                                   const v1::ModelSpec& spec)
    : shape(model_shape),
      architecture(Architecture::Of(shape)),
      inventory(spec, shape) {
  Declarer declarer(shape, inventory);
  embedding =
      DeclareEmbedding(architecture.embedding, architecture.head, declarer);
  for (const std::vector<ResidualBranchSpec>& branches : architecture.blocks) {
    declarer.EnterBlock(block_count());
    blocks.push_back(DeclareBlock(branches, declarer));
  }
  declarer.EnterBlock(-1);
  final_norm = DeclareResidualNorm(
      architecture.final_norm, "final_norm", declarer.names().final_norm,
      TokenBuffer::Cost::kCannotRecompute, declarer);
  head = DeclareHead(architecture.head, embedding, declarer);
  routing = DeclareRoutingTally(architecture.All<ExpertsSpec>(), declarer);
  DeclareResidualBuffers(*this, declarer);
  for (const bool tokenwise : {true, false})
    DeclareFp8Buffers(*this, tokenwise, declarer);
  first_backward_block = FirstBackwardBlockOf(*this);
}

ModelDescription::ModelDescription(const v1::ResolvedJob& job)
    : ModelDescription(job.shape(), job.spec().model()) {
  if (job.has_teacher())
    teacher = std::make_shared<const ModelDescription>(
        Frozen(job.teacher().shape(),
               job.spec().training().distill().teacher().quantize()));
}

ModelDescription ModelDescription::Frozen(const v1::ModelShape& shape,
                                          v1::ModelSpec::Quantize quantize) {
  v1::ModelSpec spec;
  spec.set_quantize(quantize);
  spec.add_freeze("*");
  return ModelDescription(shape, spec);
}

ModelDescription ModelDescription::FrozenWithAdapters(
    const v1::ModelShape& shape, const v1::ModelSpec& spec) {
  ModelDescription model(shape, spec);
  model.inventory.FreezeAll();
  model.first_backward_block = model.block_count();
  return model;
}

int64_t ModelDescription::ParameterCount() const {
  int64_t count = 0;
  for (const HfTensor& tensor : inventory.model_tensors())
    count += tensor.parameter->is_constant ? 0 : tensor.elements.size();
  return count;
}

int64_t ModelDescription::TrainedParameterCount() const {
  int64_t count = 0;
  for (const Parameter& parameter : parameters())
    count += parameter.storage == Storage::kTrainable ? parameter.size() : 0;
  return count;
}

std::vector<const LinearLayer*> ModelDescription::Fp8Layers() const {
  std::vector<const LinearLayer*> found;
  for (const TransformerBlock& block : blocks) {
    for (const Branch& own : block) {
      for (const LinearLayer* layer : own.linear_layers()) {
        if (layer->fp8_index >= 0) found.push_back(layer);
      }
    }
  }
  return found;
}

}  // namespace lockstep
