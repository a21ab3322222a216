// The patterns in a tokenizer.json are Oniguruma's, in its Ruby syntax.
#pragma once

#include <string>
#include <string_view>

#include "base/status.h"

namespace lockstep {

// The pattern that means the same to PCRE2, with the characters that
// `tokenizers` knows and an older PCRE2 does not. The error names what has no
// translation.
absl::StatusOr<std::string> ToPcre2Syntax(std::string_view pattern);

std::string Pcre2Literal(std::string_view text);

// One character that the Digits step, or the Punctuation step, splits at.
std::string Pcre2Digit();
std::string Pcre2Punctuation();

}  // namespace lockstep
