#include "model/layers/declarer.h"

#include <fmt/core.h>

#include <cmath>

namespace lockstep {

Declarer::Declarer(const v1::ModelShape& shape, Inventory& inventory)
    : family_(*FindFamily(shape.family())),
      body_(BodyNameOf(shape)),
      width_(shape.width()),
      layers_(shape.layers()),
      initializer_range_(shape.initializer_range()),
      inventory_(inventory),
      theirs_(body_) {}

void Declarer::EnterBlock(int block) {
  inventory_.SetBlock(block);
  ours_ = block < 0 ? "" : fmt::format("blocks.{}.", block);
  theirs_ =
      block < 0 ? body_ : fmt::format("{}{}.{}.", body_, names().blocks, block);
}

std::vector<Module> Declarer::Fused(const std::vector<std::string>& names,
                                    const std::vector<int64_t>& outputs) const {
  std::vector<Module> modules;
  for (size_t i = 0; i < outputs.size(); ++i) {
    if (i < names.size()) modules.push_back({Theirs(names[i])});
    modules.back().outputs += outputs[i];
  }
  return modules;
}

Initializer Declarer::Normal() const {
  return {Initializer::Kind::kNormal, initializer_range_};
}

Initializer Declarer::ResidualNormal() const {
  Initializer initializer = Normal();
  if (family_.shrinks_residual_layers)
    initializer.scale /= std::sqrt(2.0 * layers_);
  return initializer;
}

BufferId Declarer::Saved(TokenBuffer::Cost cost, TokenBuffer buffer) {
  buffer.lifetime = TokenBuffer::Lifetime::kUntilBackward;
  buffer.cost = cost;
  return inventory_.Add(std::move(buffer));
}

BufferId Declarer::ForWholePass(TokenBuffer buffer) {
  buffer.lifetime = TokenBuffer::Lifetime::kWholePass;
  return inventory_.Add(std::move(buffer));
}

BufferId Declarer::ForBackward(TokenBuffer buffer) {
  buffer.only_for_backward = true;
  return inventory_.Add(std::move(buffer));
}

}  // namespace lockstep
