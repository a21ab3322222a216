// Text as people save it.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "base/status.h"

namespace lockstep {

// The length of the longest prefix that is UTF-8 with no NUL.
size_t TextBytes(std::string_view bytes);

// The error for the byte at which TextBytes stopped.
absl::Status NotText(std::string_view path, int64_t line, char byte);

void AppendCharacter(char32_t code, std::string& text);

// UTF-8 with "\n" line ends and no byte-order mark, from UTF-8 or from UTF-16
// with a mark. Anything else is refused, naming `path` and the line.
absl::StatusOr<std::string> NormalizeText(std::string_view bytes,
                                          std::string_view path);

absl::StatusOr<std::string> ReadTextFile(const std::string& path,
                                         int64_t max_bytes);

// Replaces each byte that is not UTF-8, and each NUL, with U+FFFD.
std::string RepairUtf8(std::string_view bytes);

// How many of the last bytes begin a character without finishing it.
size_t UnfinishedUtf8Bytes(std::string_view bytes);

// The candidate with the smallest edit distance to `word`, the first on a tie.
std::string NearestWord(std::string_view word,
                        const std::vector<std::string>& candidates);

// "a", "a or b", "a, b or c".
std::string ListAlternatives(const std::vector<std::string>& words);

}  // namespace lockstep
