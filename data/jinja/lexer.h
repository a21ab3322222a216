#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace lockstep::jinja {

struct Token {
  enum class Kind {
    kText,
    kOpenPrint,      // {{
    kOpenStatement,  // {%
    kClose,          // }} or %}
    kName,
    kNumber,
    kString,  // Its escapes are already resolved.
    kSymbol,
    kEnd,
  };

  Kind kind = Kind::kEnd;
  std::string text;
  int line = 0;
};

// The tokens of `source`, whose lines end in "\n", through a final kEnd. Drops
// comments and the white space that `-`, trim_blocks and lstrip_blocks remove.
// Throws Failure.
std::vector<Token> Tokenize(std::string_view source);

}  // namespace lockstep::jinja
