// Reading tokenizer.json and the files beside it. Private to this folder.
#pragma once

#include <memory>
#include <span>
#include <string>
#include <string_view>

#include "base/status.h"
#include "data/tokenizer/pipeline.h"

namespace lockstep {

struct NamedJson {
  std::string name;  // For errors.
  std::string_view text;
};

// The first of `configs` to name a BOS or an EOS token decides it.
absl::StatusOr<std::unique_ptr<const Pipeline>> ParsePipeline(
    const NamedJson& tokenizer, std::span<const NamedJson> configs);

}  // namespace lockstep
