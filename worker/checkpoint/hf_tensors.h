// The table that makes a family: what transformers calls each parameter.
#pragma once

#include <string>
#include <vector>

#include "config/parameter_layout.h"

namespace lockstep {

struct HfTensor {
  // As the file has it.
  std::vector<int64_t> Shape() const;

  std::string name;
  const Parameter* parameter = nullptr;
  // Its elements of the parameter: queries, keys and values are fused into one,
  // as are the gate and the rest of a SwiGLU.
  Range elements;
  bool transposed = false;  // GPT-2 stores its products' weights [in, out].
};

inline constexpr const char* kHfHeadName = "lm_head.weight";

// A tied head has no entry. The result points into `layout`.
std::vector<HfTensor> HfTensorsOf(const v1::ModelShape& shape,
                                  const ParameterLayout& layout);

// What comes before every name but the head's: "transformer." or "model.".
std::string HfBodyPrefix(const v1::ModelShape& shape);

// Masks and frequencies that older files hold, and that are not parameters.
bool IsHfBuffer(const std::string& name);

}  // namespace lockstep
