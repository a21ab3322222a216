#pragma once

#include <string>
#include <vector>

#include "model/family.h"
#include "model/inventory.h"

namespace lockstep {

// What layers declare their parameters and buffers with, in the order that
// forward runs them. N is tokens, and a null parameter is one that the model
// lacks. Ownership: borrows the inventory.
class Declarer {
 public:
  Declarer(const v1::ModelShape& shape, Inventory& inventory);

  // -1 for what lies outside the blocks.
  void EnterBlock(int block);

  Inventory& inventory() { return inventory_; }
  const ModuleNames& names() const { return family_.modules; }
  int64_t width() const { return width_; }

  // Within the current block: a name in checkpoints, and in transformers.
  std::string Ours(const std::string& name) const { return ours_ + name; }
  std::string Theirs(const std::string& name) const { return theirs_ + name; }
  // A family has a module for each of `outputs`, or one for them all.
  std::vector<Module> Fused(const std::vector<std::string>& names,
                            const std::vector<int64_t>& outputs) const;

  Initializer Normal() const;
  // For a layer whose result is added to the residual stream.
  Initializer ResidualNormal() const;

  // Buffers that only their layer's forward pass needs, that backward reads,
  // and that only backward uses.
  BufferId Scratch(TokenBuffer buffer) {
    return inventory_.Add(std::move(buffer));
  }
  BufferId Saved(TokenBuffer::Cost cost, TokenBuffer buffer);
  BufferId ForBackward(TokenBuffer buffer);
  // For values that pass from one block to others.
  BufferId ForWholePass(TokenBuffer buffer);

  int NextFp8Index() { return fp8_layers_++; }
  int NextExpertsIndex() { return experts_layers_++; }

 private:
  const Family& family_;
  const std::string body_;
  const int64_t width_;
  const int layers_;
  const double initializer_range_;
  Inventory& inventory_;
  int fp8_layers_ = 0;
  int experts_layers_ = 0;
  std::string ours_;
  std::string theirs_;
};

}  // namespace lockstep
