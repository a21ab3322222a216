// UTF-8 text, and users' text in messages.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "base/status.h"

namespace lockstep {

// The length of the longest prefix that is UTF-8 with no NUL.
size_t TextBytes(std::string_view bytes);

void AppendCharacter(char32_t code, std::string& text);

// Replaces each byte that is not UTF-8, and each NUL, with U+FFFD.
std::string RepairUtf8(std::string_view bytes);

// Text that cannot drive a terminal or forge a line of a log: control
// characters, and those that reorder text, become escapes such as \x1b.
// Printable keeps line ends and tabs.
std::string Printable(std::string_view bytes);
std::string OneLine(std::string_view bytes);

// OneLine of the start of `bytes`, with "..." if there is more.
std::string Excerpt(std::string_view bytes, size_t max_bytes = 40);

// How many of the last bytes begin a character without finishing it.
size_t UnfinishedUtf8Bytes(std::string_view bytes);

// The candidate with the smallest edit distance to `word`, the first on a tie.
std::string NearestWord(std::string_view word,
                        const std::vector<std::string>& candidates);

// "a", "a or b", "a, b or c".
std::string ListAlternatives(const std::vector<std::string>& words);

}  // namespace lockstep
