// A pre-tokenizer's step that cuts text where a pattern matches.
#pragma once

#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "base/arithmetic.h"
#include "base/status.h"

struct pcre2_real_code_8;

namespace lockstep {

// What becomes of a match.
enum class SplitBehavior : uint8_t {
  kRemoved,
  kIsolated,
  kMergedWithPrevious,
  kMergedWithNext,
  kContiguous
};

// Threading: any number of threads may share one.
class Splitter {
 public:
  // `pattern` is in PCRE2's syntax. With `invert`, it matches the text between
  // the matches.
  static absl::StatusOr<Splitter> Create(const std::string& pattern,
                                         SplitBehavior behavior, bool invert);

  // Cuts each of `pieces`, which are ranges of valid UTF-8 in `text`. None is
  // left empty.
  absl::Status Split(std::string_view text, std::vector<Range>& pieces) const;

  // For a tokenizer's fingerprint.
  const std::string& description() const { return description_; }

 private:
  std::shared_ptr<pcre2_real_code_8> code_;
  SplitBehavior behavior_ = SplitBehavior::kIsolated;
  bool invert_ = false;
  std::string description_;
};

}  // namespace lockstep
