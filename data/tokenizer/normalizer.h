// Rewrites of the text before it is cut into words, which can remember where
// each byte came from.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace lockstep {

// A stretch of text that can tell its offsets in the caller's original.
struct TextSpan {
  std::string_view text;
  // For each byte, the original offset just past it. Null if the bytes are the
  // original's own, from `start` on, or if nobody will ask.
  const uint32_t* ends = nullptr;
  uint32_t start = 0;

  // Where the first `size` bytes end in the original.
  uint32_t OriginalEnd(size_t size) const {
    return ends != nullptr && size > 0 ? ends[size - 1] : start + size;
  }
  TextSpan Slice(size_t begin, size_t end) const {
    return {text.substr(begin, end - begin),
            ends != nullptr ? ends + begin : nullptr, OriginalEnd(begin)};
  }
};

// Ownership: a result lives until the next call, and no longer than the input,
// which must be valid UTF-8. Its offsets hold only if `track` is set.
class Rewriter {
 public:
  TextSpan ComposeNfc(const TextSpan& input, bool track);
  // Turns each space into "▁", and puts one more in front if `prepend` is set.
  TextSpan MarkSpaces(const TextSpan& input, bool prepend, bool track);

 private:
  void Reset(bool track);
  void Copy(const TextSpan& input, size_t begin, size_t end);
  void Insert(std::string_view bytes, uint32_t original_end);
  TextSpan Result(const TextSpan& input) const;
  std::string_view ComposeCluster(std::string_view cluster);

  bool track_ = false;
  std::string text_;
  std::vector<uint32_t> ends_;
  std::vector<int32_t> codes_;
  std::string cluster_;
};

// The "normalizer" of a tokenizer.json. NFC never comes with the other two.
struct Normalizer {
  bool nfc = false;
  bool marks_spaces = false;
  bool prepends_mark = false;  // Only with `marks_spaces`.

  // `continues` says that `input` is not the start of its stretch.
  TextSpan Apply(const TextSpan& input, bool continues, bool track,
                 Rewriter& rewriter) const;
};

}  // namespace lockstep
