#include "data/rollouts/rollout.h"

#include <algorithm>
#include <cmath>

#include "absl/strings/ascii.h"
#include "base/text.h"
#include "base/units.h"
#include "proto/step_size.h"

namespace lockstep {
namespace {

using google::protobuf::RepeatedField;

absl::Status CheckIds(std::string_view name, const RepeatedField<int32_t>& ids,
                      int32_t vocab_size) {
  if (ids.empty())
    return InvalidArgument("{} is empty, but needs at least one token.", name);
  for (int i = 0; i < ids.size(); ++i) {
    if (ids[i] >= 0 && ids[i] < vocab_size) continue;
    return InvalidArgument(
        "{}[{}] is {}, but the model's vocabulary has ids from 0 to {}. Use "
        "this model's own tokenizer.",
        name, i, ids[i], vocab_size - 1);
  }
  return absl::OkStatus();
}

absl::Status CheckFinite(std::string_view name,
                         const RepeatedField<float>& values) {
  for (int i = 0; i < values.size(); ++i) {
    if (std::isfinite(values[i])) continue;
    return InvalidArgument("{}[{}] is {}, but must be finite in FP32.", name, i,
                           values[i]);
  }
  return absl::OkStatus();
}

absl::Status CheckRollout(const v1::Rollout& rollout, RolloutLimits limits) {
  RETURN_IF_ERROR(
      CheckIds("prompt_ids", rollout.prompt_ids(), limits.vocab_size));
  RETURN_IF_ERROR(
      CheckIds("completion_ids", rollout.completion_ids(), limits.vocab_size));
  const int length = rollout.completion_ids_size();
  if (rollout.logprobs_size() != length) {
    return InvalidArgument(
        "logprobs has {}, but completion_ids has {}. Give one for each token.",
        Plural(rollout.logprobs_size(), "value"), length);
  }
  if (rollout.advantage_size() != 1 && rollout.advantage_size() != length) {
    return InvalidArgument(
        "advantage has {}, but completion_ids has {}. Give one number, or one "
        "for each token.",
        Plural(rollout.advantage_size(), "value"), length);
  }
  RETURN_IF_ERROR(CheckFinite("logprobs", rollout.logprobs()));
  RETURN_IF_ERROR(CheckFinite("advantage", rollout.advantage()));
  if (TokensOf(rollout) <= limits.sequence_length) return absl::OkStatus();
  return InvalidArgument(
      "prompt_ids and completion_ids have {} tokens, but data.sequence_length "
      "is {}. Sample fewer, or cancel the job and submit it with a longer one.",
      TokensOf(rollout), limits.sequence_length);
}

// A spelling of our own, which no protobuf release can change.
template <typename Value>
void AddList(const RepeatedField<Value>& values, Checksum& checksum) {
  const int32_t size = values.size();
  checksum.Add({reinterpret_cast<const char*>(&size), sizeof(size)});
  checksum.Add(
      {reinterpret_cast<const char*>(values.data()), size * sizeof(Value)});
}

}  // namespace

absl::Status RolloutChecker::Add(const Rollouts& rollouts) {
  for (const v1::Rollout& rollout : rollouts) {
    ++count_;
    if (const absl::Status status = CheckRollout(rollout, limits_);
        !status.ok())
      return WithContext(fmt::format("rollout {}", count_), status);
    tokens_ += TokensOf(rollout);
    if (tokens_ > kMaxTokensPerStep) {
      return InvalidArgument(
          "rollout {}: a step may have {} tokens. Send the rest in the next.",
          count_, kMaxTokensPerStep);
    }
    AddList(rollout.prompt_ids(), checksum_);
    AddList(rollout.completion_ids(), checksum_);
    AddList(rollout.logprobs(), checksum_);
    AddList(rollout.advantage(), checksum_);
  }
  return absl::OkStatus();
}

absl::StatusOr<std::string> RolloutChecker::Finish() const {
  if (count_ == 0) return InvalidArgument("A step needs at least one rollout.");
  return checksum_.Hex();
}

absl::Status CheckFigures(const Figures& figures) {
  constexpr size_t kMostFigures = 64;
  constexpr size_t kMaxNameBytes = 64;
  if (figures.size() > kMostFigures)
    return InvalidArgument("A step may have {} figures.", kMostFigures);
  const auto is_plain = [](char c) {
    return absl::ascii_isalnum(c) || c == '_' || c == '-' || c == '.';
  };
  for (const auto& [name, value] : figures) {
    if (name.empty() || name.size() > kMaxNameBytes ||
        !std::ranges::all_of(name, is_plain)) {
      return InvalidArgument(
          "The figure \"{}\" needs a name of up to {} letters, digits, `_`, "
          "`-` and `.`.",
          Excerpt(name), kMaxNameBytes);
    }
    if (!std::isfinite(value))
      return InvalidArgument("The figure {} is {}, but must be finite.", name,
                             value);
  }
  return absl::OkStatus();
}

}  // namespace lockstep
