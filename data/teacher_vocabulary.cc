#include "data/teacher_vocabulary.h"

#include <algorithm>
#include <array>
#include <cstdlib>

#include "base/file.h"
#include "base/text.h"
#include "data/job_data.h"

namespace lockstep {
namespace {

using SharedTokenizer = std::shared_ptr<const Tokenizer>;

// Models of one tokenizer pad their vocabularies to different multiples.
constexpr int kMostVocabPadding = 1024;

std::string QuoteToken(const Tokenizer& tokenizer, int32_t id) {
  const std::string text = tokenizer.Decode({&id, 1});
  return text.empty() ? "no token" : fmt::format("\"{}\"", Excerpt(text));
}

// As a clause, or "".
std::string DescribeOtherToken(const Tokenizer& ours, const Tokenizer& theirs) {
  const int32_t ids = std::max(ours.vocab_size(), theirs.vocab_size());
  for (int32_t id = 0; id < ids; ++id) {
    // Twice, since a decoder may drop the first one's leading space.
    const std::array twice = {id, id};
    if (ours.Decode(twice) != theirs.Decode(twice))
      return fmt::format("its id {} is {}, and the job's is {}", id,
                         QuoteToken(theirs, id), QuoteToken(ours, id));
  }
  return "";
}

// The same tokens may be merged otherwise. Their own texts, run together, reach
// every merge and every kind of character.
absl::StatusOr<std::string> DescribeOtherEncoding(
    const SharedTokenizer& ours, const SharedTokenizer& theirs) {
  constexpr int32_t kTokensInAText = 4;
  Encoder our_encoder(ours);
  Encoder their_encoder(theirs);
  for (int32_t first = 0; first < ours->vocab_size(); first += kTokensInAText) {
    std::vector<int32_t> ids;
    for (int32_t id = first; id < first + kTokensInAText; ++id) {
      if (!ours->IsAdded(id)) ids.push_back(id);
    }
    const std::string text = RepairUtf8(ours->Decode(ids));
    std::vector<int32_t> our_ids;
    std::vector<int32_t> their_ids;
    RETURN_IF_ERROR(our_encoder.Encode(text, our_ids, {}));
    RETURN_IF_ERROR(their_encoder.Encode(text, their_ids, {}));
    if (our_ids != their_ids)
      return fmt::format("it splits \"{}\" into other tokens", Excerpt(text));
  }
  return std::string();
}

// Null if there is none. Opening the data reports one that is needed and
// cannot be read.
SharedTokenizer OwnTokenizerOf(const v1::ResolvedJob& job,
                               const TextSettings& text) {
  const absl::StatusOr<TextCodec> codec = TextCodec::Open(text);
  if (!codec.ok() ||
      (codec->is_bytes && text.tokenizer.empty() && ReadsOnlyTokenShards(job)))
    return nullptr;
  return codec->tokenizer;
}

}  // namespace

absl::Status CheckTeacherVocabulary(const v1::ResolvedJob& job,
                                    const TextSettings& text,
                                    const std::string& teacher_dir) {
  if (!job.has_teacher()) return absl::OkStatus();
  const auto& teacher = job.spec().training().distill().teacher();
  const std::string subject = fmt::format("training.distill.teacher is {}",
                                          teacher.path() + teacher.hub());
  const SharedTokenizer ours = OwnTokenizerOf(job, text);
  if (!ours || !PathExists(JoinPath(teacher_dir, "tokenizer.json"))) {
    const int own_size = job.shape().vocab_size();
    const int size = job.teacher().shape().vocab_size();
    if (std::abs(own_size - size) <= kMostVocabPadding) return absl::OkStatus();
    return InvalidArgument(
        "{}, whose vocabulary has {} entries, but the model's has {}. Use a "
        "teacher with the model's tokenizer.",
        subject, size, own_size);
  }
  const absl::StatusOr<SharedTokenizer> theirs = Tokenizer::Load(teacher_dir);
  RETURN_IF_ERROR(WithContext("training.distill.teacher", theirs.status()));
  if (ours->fingerprint() == (*theirs)->fingerprint()) return absl::OkStatus();
  std::string difference = DescribeOtherToken(*ours, **theirs);
  if (difference.empty()) {
    ASSIGN_OR_RETURN(difference, DescribeOtherEncoding(ours, *theirs));
  }
  if (difference.empty()) return absl::OkStatus();
  return InvalidArgument(
      "{}, whose tokenizer gives other ids: {}. {}", subject, difference,
      text.untrained
          ? fmt::format("Set data.tokenizer to {}.", teacher_dir)
          : std::string("Use a teacher with the model's tokenizer."));
}

}  // namespace lockstep
