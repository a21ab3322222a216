// Where a text can be cut without changing its ids. Private to this folder.
#pragma once

#include <string_view>

#include "data/tokenizer/pipeline.h"

namespace lockstep {

// See Tokenizer::SafeCut.
size_t LastSafeCut(const Pipeline& pipeline, std::string_view text,
                   size_t from);

}  // namespace lockstep
