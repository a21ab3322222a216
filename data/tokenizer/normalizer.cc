#include "data/tokenizer/normalizer.h"

#include <utf8proc.h>

#include <algorithm>
#include <array>

#include "base/text.h"
#include "data/tokenizer/characters.h"

namespace lockstep {
namespace {

// A mark that is newer than the reference's Unicode is a starter to it.
int CombiningClass(int32_t code) {
  return (CharacterTraits()[code] & kNfcUnstable) != 0
             ? utf8proc_get_property(code)->combining_class
             : 0;
}

// utf8proc's own ordering is quadratic in the length of a run of marks.
void SortMarks(std::vector<int32_t>& codes) {
  const auto is_starter = [](int32_t c) { return CombiningClass(c) == 0; };
  for (auto run = codes.begin(); run != codes.end();) {
    run = std::find_if_not(run, codes.end(), is_starter);
    const auto end = std::find_if(run, codes.end(), is_starter);
    if (end - run > 1) {
      std::stable_sort(run, end, [](int32_t a, int32_t b) {
        return CombiningClass(a) < CombiningClass(b);
      });
    }
    run = end;
  }
}

}  // namespace

void Rewriter::Reset(bool track) {
  track_ = track;
  text_.clear();
  ends_.clear();
}

void Rewriter::Copy(const TextSpan& input, size_t begin, size_t end) {
  text_.append(input.text.substr(begin, end - begin));
  if (!track_) return;
  for (size_t i = begin; i < end; ++i) {
    ends_.push_back(input.OriginalEnd(i + 1));
  }
}

void Rewriter::Insert(std::string_view bytes, uint32_t original_end) {
  text_.append(bytes);
  if (track_) ends_.resize(text_.size(), original_end);
}

TextSpan Rewriter::Result(const TextSpan& input) const {
  return {text_, track_ ? ends_.data() : nullptr, input.start};
}

std::string_view Rewriter::ComposeCluster(std::string_view cluster) {
  codes_.clear();
  for (size_t offset = 0; offset < cluster.size();) {
    const auto [code, size] = CharacterAt(cluster, offset);
    // Unicode promises that no canonical decomposition is longer.
    std::array<int32_t, 4> parts{};
    const auto count =
        utf8proc_decompose_char(static_cast<int32_t>(code), parts.data(),
                                parts.size(), UTF8PROC_DECOMPOSE, nullptr);
    codes_.insert(codes_.end(), parts.begin(), parts.begin() + count);
    offset += size;
  }
  SortMarks(codes_);
  codes_.resize(utf8proc_normalize_utf32(
      codes_.data(), std::ssize(codes_),
      static_cast<utf8proc_option_t>(UTF8PROC_COMPOSE | UTF8PROC_STABLE)));
  cluster_.clear();
  for (const int32_t code : codes_) AppendCharacter(code, cluster_);
  return cluster_;
}

TextSpan Rewriter::ComposeNfc(const TextSpan& input, bool track) {
  Reset(track);
  const std::string_view text = input.text;
  const std::span<const uint8_t> traits = CharacterTraits();
  size_t copied = 0;
  // A cluster is a stable character and the unstable ones after it. NFC treats
  // each on its own, and leaves a lone stable character alone.
  size_t start = 0;
  bool may_change = false;
  const auto finish_cluster = [&](size_t end) {
    const std::string_view cluster = text.substr(start, end - start);
    const std::string_view composed = ComposeCluster(cluster);
    if (composed == cluster) return;
    // The first character keeps its own offsets if nothing joined it.
    const size_t first = CharacterAt(cluster, 0).size;
    const size_t kept =
        composed.starts_with(cluster.substr(0, first)) ? first : 0;
    Copy(input, copied, start + kept);
    Insert(composed.substr(kept), input.OriginalEnd(end));
    copied = end;
  };
  for (size_t offset = 0; offset < text.size();) {
    const auto [code, size] = CharacterAt(text, offset);
    const bool unstable = (traits[code] & kNfcUnstable) != 0;
    if (!unstable) {
      if (may_change) finish_cluster(offset);
      start = offset;
    }
    may_change = unstable;
    offset += size;
  }
  if (may_change) finish_cluster(text.size());
  if (copied == 0) return input;
  Copy(input, copied, text.size());
  return Result(input);
}

TextSpan Rewriter::MarkSpaces(const TextSpan& input, bool prepend, bool track) {
  Reset(track);
  if (prepend) Insert(kSpaceMark, input.start);
  size_t copied = 0;
  for (size_t space = input.text.find(' '); space != std::string_view::npos;
       space = input.text.find(' ', copied)) {
    Copy(input, copied, space);
    copied = space + 1;
    Insert(kSpaceMark, input.OriginalEnd(copied));
  }
  Copy(input, copied, input.text.size());
  return Result(input);
}

TextSpan Normalizer::Apply(const TextSpan& input, bool continues, bool track,
                           Rewriter& rewriter) const {
  if (nfc) return rewriter.ComposeNfc(input, track);
  if (!marks_spaces) return input;
  return rewriter.MarkSpaces(input, prepends_mark && !continues, track);
}

}  // namespace lockstep
