#pragma once

#include <span>
#include <vector>

#include "data/batch.h"
#include "data/token_file.h"

namespace lockstep {

// Token files end to end, cut into sequences: sequence i of length T is tokens
// [i·T, i·T + T], its inputs and targets one apart.
// Threading: immutable.
class TokenStream {
 public:
  explicit TokenStream(std::vector<TokenFile> files);

  const std::vector<TokenFile>& files() const { return files_; }
  int64_t size() const { return ends_.empty() ? 0 : ends_.back(); }

  // `with_tail` counts a last sequence that the stream does not fill.
  int64_t SequenceCount(int64_t length, bool with_tail) const;

  // Past the end of the stream comes padding, which has no targets.
  absl::Status ReadSequence(int64_t index, int64_t length,
                            const SequenceArrays& out) const;

  absl::StatusOr<int64_t> TrainedTokens(int64_t index, int64_t length) const;

  // A sequence's `length` + 1 tokens.
  absl::StatusOr<std::vector<MarkedToken>> Window(int64_t index,
                                                  int64_t length) const;

 private:
  std::vector<TokenFile> files_;
  std::vector<int64_t> ends_;
};

// The inputs, targets and positions of all but a window's last token.
void WriteSequence(std::span<const MarkedToken> window,
                   const SequenceArrays& out);

}  // namespace lockstep
