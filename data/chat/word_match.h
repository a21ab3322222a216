// Whether a text was printed, by its words alone: templates trim text, escape
// it, and replace its markup, none of which loses anything.
#pragma once

#include <string_view>

namespace lockstep {

// The offset just past the first word of `text` that is not markup, such as
// <think> or /no_think. If there is none, that of the end of `text`.
size_t EndOfFirstWord(std::string_view text);

// Whether `printed` starts with the words of `text`, in order and close
// together.
bool StartsWithWordsOf(std::string_view printed, std::string_view text);

// Where in `printed` the first word of `text` ends, with the other words after
// it; or npos.
size_t FindWordsOf(std::string_view printed, std::string_view text);

}  // namespace lockstep
