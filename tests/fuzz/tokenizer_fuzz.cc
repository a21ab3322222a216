// The input is a tokenizer.json, then optionally NUL and a text. Any file may
// be refused, but one that is accepted must keep the promises of tokenizer.h.
// The files in tests/tokenizer/golden make good seeds.

#include <algorithm>

#include "base/logging.h"
#include "data/tokenizer/tokenizer.h"

namespace lockstep {
namespace {

constexpr std::string_view kDefaultText =
    "It's  2023,\n\n e\u0301 中文<|endoftext|> <s>the window</s> 😀 ▁x";

void CheckPromises(const std::shared_ptr<const Tokenizer>& tokenizer,
                   std::string_view text) {
  const size_t cut = tokenizer->SafeCut(text.substr(0, text.size() * 2 / 3));
  Encoder encoder(tokenizer);
  std::vector<int32_t> whole;
  std::vector<uint32_t> ends;
  if (!encoder.Encode(text, whole, {.ends = &ends}).ok()) return;
  if (ends.size() != whole.size() ||
      !std::is_sorted(ends.begin(), ends.end()) ||
      (!ends.empty() && ends.back() > text.size())) {
    Crash("The ends do not fit the text.");
  }
  for (const int32_t id : whole) {
    if (id < 0 || id >= tokenizer->vocab_size()) Crash("An id is unknown.");
  }
  tokenizer->Decode(whole);
  if (cut == 0) return;
  std::vector<int32_t> parts;
  if (!encoder.Encode(text.substr(0, cut), parts, {}).ok() ||
      !encoder.Encode(text.substr(cut), parts, {.continues = true}).ok() ||
      parts != whole) {
    Crash("A safe cut changed the ids.");
  }
}

}  // namespace
}  // namespace lockstep

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  const std::string_view input(reinterpret_cast<const char*>(data), size);
  const size_t nul = input.find('\0');
  const auto tokenizer =
      lockstep::Tokenizer::Parse(input.substr(0, nul), "", "input");
  if (tokenizer.ok()) {
    lockstep::CheckPromises(*tokenizer, nul == std::string_view::npos
                                            ? lockstep::kDefaultText
                                            : input.substr(nul + 1));
  }
  return 0;
}
