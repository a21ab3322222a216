#pragma once

#include <deque>
#include <string>
#include <vector>

#include "lockstep/v1/job_spec.pb.h"
#include "model/hf_tensor.h"
#include "model/token_buffer.h"

namespace lockstep {

// All that a model's layers have declared. As they declare it, it applies the
// job's `freeze`, `lora`, `quantize`, and trained and added tokens.
// Ownership: pointers to its parameters survive its being moved.
class Inventory {
 public:
  Inventory(v1::ModelSpec spec, const v1::ModelShape& shape);
  Inventory(Inventory&&) noexcept = default;

  // What is declared from here on belongs to a later layer than all before it.
  void NextStage() { ++stage_; }
  void SetBlock(int block) { block_ = block; }
  // As Parameter's, for what is declared from here on.
  void SetTokenwiseBranch(int branch) { tokenwise_branch_ = branch; }

  // `parameter` needs its name, role, initializer and, for a matrix, cols. The
  // modules give its other side.
  const Parameter* Add(Parameter parameter, const std::vector<Module>& modules);
  BufferId Add(TokenBuffer buffer);
  // For one of transformers' modules that files may hold, and nothing reads.
  void AddUnusedModule(const std::string& module) {
    unused_modules_.push_back(module);
  }
  // Overlays stay, as frozen parameters.
  void FreezeAll();

  // Overlays included.
  const std::deque<Parameter>& parameters() const { return parameters_; }
  const std::vector<TokenBuffer>& buffers() const { return buffers_; }
  // In the order of an export. A tied head has no entry.
  const std::vector<HfTensor>& model_tensors() const { return model_tensors_; }
  // What a PEFT folder holds; empty without an adapter.
  const std::vector<HfTensor>& adapter_tensors() const {
    return adapter_tensors_;
  }
  // The modules that could have an adapter, and those that do. The first
  // expert's stand for all.
  const std::vector<std::string>& linear_modules() const {
    return linear_modules_;
  }
  const std::vector<std::string>& adapted_modules() const {
    return adapted_modules_;
  }
  const std::vector<std::string>& unused_modules() const {
    return unused_modules_;
  }
  // Experts train alike. This is one of their modules that the job's `freeze`
  // or `lora.targets` treat otherwise than the first expert's, or "".
  const std::string& singled_out_expert() const { return singled_out_expert_; }
  float dropout() const { return static_cast<float>(spec_.lora().dropout()); }

 private:
  Parameter& Register(Parameter parameter);
  void AddModelTensors(const std::vector<HfTensor>& tensors);
  bool IsFrozenByName(const std::string& tensor) const;
  // Whether the job trains the module itself, or else an adapter for it.
  bool Trains(const Module& module, const std::vector<HfTensor>& tensors);
  Storage FrozenStorageOf(const Parameter& parameter) const;
  Parameter& AddSlice(Parameter& frozen, const std::string& suffix,
                      Range elements);
  // `saved` are indexes into `modules`: those of lora.modules_to_save.
  void AddSavedModules(Parameter& parameter, const std::vector<Module>& modules,
                       const std::vector<size_t>& saved);
  void AddTokenRows(Parameter& frozen, const std::string& module);
  // `adapted` are indexes into `modules`.
  void AddAdapters(Parameter& frozen, const std::vector<Module>& modules,
                   const std::vector<size_t>& adapted);

  v1::ModelSpec spec_;
  std::vector<Range> trained_tokens_;  // Runs of consecutive ids.
  Range new_tokens_;
  bool adapter_holds_tables_;
  bool has_tied_head_ = false;
  bool stores_transposed_;
  bool experts_in_mxfp4_;
  int64_t shared_adapter_rank_;
  int stage_ = 0;
  int block_ = -1;
  int tokenwise_branch_ = -1;
  std::deque<Parameter> parameters_;
  std::vector<TokenBuffer> buffers_;
  std::vector<HfTensor> model_tensors_;
  std::vector<HfTensor> adapter_tensors_;
  std::vector<std::string> linear_modules_;
  std::vector<std::string> adapted_modules_;
  std::vector<std::string> unused_modules_;
  std::string singled_out_expert_;
};

// Whether an entry of model.freeze names a tensor.
bool MatchesGlob(const std::string& glob, const std::string& tensor);

}  // namespace lockstep
