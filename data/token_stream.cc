#include "data/token_stream.h"

#include <algorithm>

#include "base/arithmetic.h"

namespace lockstep {

TokenStream::TokenStream(std::vector<TokenFile> files)
    : files_(std::move(files)) {
  for (const TokenFile& file : files_) ends_.push_back(size() + file.size());
}

int64_t TokenStream::SequenceCount(int64_t length, bool with_tail) const {
  const int64_t targets = std::max<int64_t>(0, size() - 1);
  return with_tail ? CeilDiv(targets, length) : targets / length;
}

absl::StatusOr<std::vector<MarkedToken>> TokenStream::Window(
    int64_t index, int64_t length) const {
  std::vector<MarkedToken> window(length + 1, kStartsDocument);
  const Range wanted{index * length, (index + 1) * length + 1};
  for (auto i = std::ranges::upper_bound(ends_, wanted.begin) - ends_.begin();
       i < std::ssize(files_); ++i) {
    const int64_t origin = ends_[i] - files_[i].size();
    if (origin >= wanted.end) break;
    const Range part = Intersection(wanted, {origin, ends_[i]});
    RETURN_IF_ERROR(files_[i].Read(part.Shifted(-origin),
                                   &window[part.begin - wanted.begin]));
  }
  return window;
}

absl::Status TokenStream::ReadSequence(int64_t index, int64_t length,
                                       const SequenceArrays& out) const {
  ASSIGN_OR_RETURN(const std::vector<MarkedToken> window,
                   Window(index, length));
  WriteSequence(window, out);
  return absl::OkStatus();
}

void WriteSequence(std::span<const MarkedToken> window,
                   const SequenceArrays& out) {
  for (size_t i = 0; i + 1 < window.size(); ++i) {
    out.tokens[i] = static_cast<int32_t>(window[i] & kIdMask);
    out.targets[i] = (window[i + 1] & kTrained) != 0
                         ? static_cast<int32_t>(window[i + 1] & kIdMask)
                         : kNoTarget;
    out.positions[i] = i == 0 || (window[i] & kStartsDocument) != 0
                           ? 0
                           : out.positions[i - 1] + 1;
  }
}

absl::StatusOr<int64_t> TokenStream::TrainedTokens(int64_t index,
                                                   int64_t length) const {
  if (!files_.front().marked)
    return std::min(length, size() - 1 - index * length);
  ASSIGN_OR_RETURN(const std::vector<MarkedToken> window,
                   Window(index, length));
  return std::count_if(window.begin() + 1, window.end(), [](MarkedToken token) {
    return (token & kTrained) != 0;
  });
}

}  // namespace lockstep
