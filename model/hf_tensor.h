// transformers' and PEFT's tensors, and their places in our parameters.
#pragma once

#include <string>
#include <vector>

#include "model/parameter.h"

namespace lockstep {

// A file's outputs may be runs that come from our two halves in turn.
struct Interleaving {
  int64_t run = 0;  // 0 if they are in our order.
  bool starts_with_second = false;
};

// One of transformers' modules: all of a layer's outputs, or some.
struct Module {
  enum class Form : uint8_t {
    kModule,          // It has a ".weight", and perhaps a ".bias".
    kTensor,          // The name is a tensor's own.
    kEachExpert,      // A module for each expert, whose index stands for "{}".
    kFusedExperts,    // A tensor for all experts, and perhaps one with "_bias".
    kStackedExperts,  // The same, but not transposed, and with no bias.
  };

  static bool IsFused(Form form) {
    return form == Form::kFusedExperts || form == Form::kStackedExperts;
  }

  // An expert's own module, or else the only one.
  std::string NameFor(int64_t expert) const;

  std::string name;
  int64_t outputs = 0;  // Of one expert.
  Form form = Form::kModule;
  Interleaving interleaving;
  std::vector<int64_t> vector_shape;  // As HfTensor's.
};

// Neighbours in a list that have one name are the rows of one tensor.
struct HfTensor {
  enum class Layout : uint8_t {
    kAsIs,
    kInterleaved,  // As is, but for its `interleaving`.
    kTransposed,
    kFusedExperts,    // [experts, inputs, outputs]; a bias [experts, outputs]
    kStackedExperts,  // [experts, outputs, inputs]
    kFusedAdapterB,   // [outputs, rank · experts], in column j · experts + e
  };

  // As the file has it.
  std::vector<int64_t> Shape() const;

  std::string name;
  const Parameter* parameter = nullptr;
  Range elements;
  Layout layout = Layout::kAsIs;
  Interleaving interleaving;
  std::vector<int64_t>
      vector_shape;  // For a vector of ours that is none there.
};

// Those of a module that has `outputs` of the parameter's, or of each expert's.
std::vector<HfTensor> TensorsOf(const Module& module,
                                const Parameter& parameter, Range outputs,
                                bool transposed);

// PEFT's, for an adapter that has `ranks` of A's rows, and all of B.
std::vector<HfTensor> AdapterTensorsOf(const Module& module, const Parameter& a,
                                       Range ranks, const Parameter& b);

}  // namespace lockstep
