#include "data/tokenizer/safe_cut.h"

#include <algorithm>
#include <array>

#include "data/tokenizer/characters.h"

namespace lockstep {
namespace {

bool Has(Character character, CharacterTrait trait) {
  return (CharacterTraits()[character.code] & trait) != 0;
}

// Whether the normalizer, the pre-tokenizer and BPE all keep the two apart.
bool AreIndependent(const Pipeline& pipeline, Character before,
                    Character after) {
  if (pipeline.strips_whitespace && Has(before, kWhitespace)) return false;
  // `after` may yet take a mark, but that never changes its kind.
  if (pipeline.normalizer.nfc &&
      (Has(before, kNfcUnstable) || Has(after, kNfcUnstable))) {
    return false;
  }
  if (pipeline.byte_level) {
    return pipeline.MapsBytesToIds() ||
           AlwaysEndsWord(pipeline.pattern, before, after);
  }
  const auto marked = [](Character character) {
    return character.code == ' ' ? kSpaceMarkCode : character.code;
  };
  return !pipeline.joined_pairs.MayJoin(marked(before), marked(after));
}

// These tokens are found in normalized text, so the text around the cut is
// normalized to look for them.
bool MayTouchNormalizedToken(const Pipeline& pipeline, std::string_view text,
                             size_t cut) {
  const AddedTokenMatcher& tokens = pipeline.bare_normalized_tokens;
  const Normalizer& normalizer = pipeline.normalizer;
  if (tokens.longest_bytes() == 0) return false;
  // Whole characters, and one to spare in case the last takes a mark.
  const size_t reach = tokens.longest_bytes() + 8;
  size_t begin = cut - std::min(cut, reach);
  while (IsContinuationByte(text[begin])) ++begin;
  std::string_view window = text.substr(begin, cut + reach - begin);
  if (normalizer.nfc) {
    if (cut + reach > text.size()) return true;
    // Where NFC has work to do, a token can come from a much longer stretch.
    for (size_t offset = 0; offset + 4 <= window.size();) {
      const Character character = CharacterAt(window, offset);
      if (character.size == 0 || Has(character, kNfcUnstable)) return true;
      offset += character.size;
    }
  }
  if (!normalizer.marks_spaces) return tokens.MayTouch(window, cut - begin);
  Rewriter rewriter;
  const auto marked = [&](std::string_view part) {
    return rewriter.MarkSpaces({part}, /*prepend=*/false, /*track=*/false).text;
  };
  const size_t offset = marked(window.substr(0, cut - begin)).size();
  return tokens.MayTouch(marked(window), offset);
}

}  // namespace

size_t LastSafeCut(const Pipeline& pipeline, std::string_view text,
                   size_t from) {
  // Nothing is known of how far their patterns look.
  if (pipeline.HasSplitters()) return 0;
  // Pairs that were found to join, so that an endless word is scanned quickly.
  std::array<uint64_t, 4096> joined;
  joined.fill(UINT64_MAX);
  // The end is never safe, since what follows it is unknown.
  for (size_t cut = text.empty() ? 0 : text.size() - 1; cut > from; --cut) {
    const Character after = CharacterAt(text, cut);
    if (after.size == 0) continue;
    const auto last = static_cast<uint8_t>(text[cut - 1]);
    const Character before =
        last < 0x80 ? Character{last, 1} : CharacterBefore(text, cut);
    const uint64_t pair = uint64_t{before.code} << 32 | after.code;
    uint64_t& known = joined[(before.code * 67 + after.code) % joined.size()];
    if (before.size == 0 || known == pair) continue;
    if (!AreIndependent(pipeline, before, after)) {
      known = pair;
    } else if (!pipeline.raw_tokens.MayTouch(text, cut) &&
               !MayTouchNormalizedToken(pipeline, text, cut)) {
      return cut;
    }
  }
  return 0;
}

}  // namespace lockstep
