#include "data/chat/word_match.h"

#include "absl/strings/ascii.h"
#include "data/jinja/python_string.h"
#include "data/jinja/value_printer.h"

namespace lockstep {
namespace {

constexpr size_t kNotFound = std::string_view::npos;

bool IsWordCharacter(char32_t code) {
  return code < 0x80 ? absl::ascii_isalnum(code) || code == '_'
                     : IsPrintable(code);
}

// The length of the tag or switch that `text` starts with, or 0.
size_t MarkupSize(std::string_view text) {
  constexpr size_t kMaxTagBytes = 40;
  for (const std::string_view flag :
       {"/think", "/no_think", "/nothink", "/system_override", "[THINK]",
        "[/THINK]"}) {
    if (text.starts_with(flag)) return flag.size();
  }
  if (!text.starts_with('<')) return 0;
  const size_t end = text.substr(0, kMaxTagBytes).find_first_of("> \n");
  return end != kNotFound && text[end] == '>' ? end + 1 : 0;
}

// Removes the next word from `text`, with what is before it. Empty at the end.
std::string_view TakeWord(std::string_view& text) {
  while (!text.empty()) {
    if (const size_t size = MarkupSize(text); size > 0) {
      text.remove_prefix(size);
      continue;
    }
    const std::string_view start = text;
    if (!IsWordCharacter(TakeCharacter(text).code)) continue;
    for (std::string_view rest = text;
         !rest.empty() && IsWordCharacter(TakeCharacter(rest).code);)
      text = rest;
    return start.substr(0, start.size() - text.size());
  }
  return {};
}

// Where `word` ends in `printed`, if it starts within `reach` bytes; or npos.
size_t EndOfWord(std::string_view printed, std::string_view word,
                 size_t reach) {
  const auto end_of = [&](std::string_view spelling) {
    const size_t at =
        FindText(printed.substr(0, reach + spelling.size()), spelling);
    return at == kNotFound ? at : at + spelling.size();
  };
  if (const size_t end = end_of(word); end != kNotFound) return end;
  const std::string json =
      PrintJson(Value::View(word), {.ensure_ascii = true}).value_or("\"\"");
  return end_of(std::string_view(json).substr(1, json.size() - 2));
}

}  // namespace

size_t EndOfFirstWord(std::string_view text) {
  std::string_view rest = text;
  TakeWord(rest);
  return text.size() - rest.size();
}

bool StartsWithWordsOf(std::string_view printed, std::string_view text) {
  // An escape is at most this long, and a template may add a few tags.
  constexpr size_t kMaxEscapeBytes = 8;
  constexpr size_t kMaxAddedBytes = 64;
  if (printed.starts_with(text)) return true;
  while (true) {
    const size_t before = text.size();
    const std::string_view word = TakeWord(text);
    if (word.empty()) return true;
    const size_t gap = before - text.size() - word.size();
    const size_t end =
        EndOfWord(printed, word, kMaxEscapeBytes * gap + kMaxAddedBytes);
    if (end == kNotFound) return false;
    printed.remove_prefix(end);
  }
}

size_t FindWordsOf(std::string_view printed, std::string_view text) {
  // Bounds the time that a text of one repeated word can take.
  constexpr int kMostTries = 100;
  const size_t exact = FindText(printed, text);
  if (exact != kNotFound) return exact + EndOfFirstWord(text);
  const std::string_view first = TakeWord(text);
  size_t at = 0;
  for (int tries = 0; tries < kMostTries && !first.empty(); ++tries) {
    const size_t end = EndOfWord(printed.substr(at), first, printed.size());
    if (end == kNotFound) break;
    at += end;
    if (StartsWithWordsOf(printed.substr(at), text)) return at;
  }
  return kNotFound;
}

}  // namespace lockstep
