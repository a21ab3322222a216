#include "data/rollouts/rollout_file.h"

#include <cmath>
#include <limits>

#include "base/json.h"
#include "base/text.h"
#include "base/units.h"
#include "data/records/record_reader.h"

namespace lockstep {
namespace {

bool AppendValue(const Json& value,
                 google::protobuf::RepeatedField<int32_t>& ids) {
  if (!value.is_number_integer() ||
      std::abs(value.get<double>()) > std::numeric_limits<int32_t>::max())
    return false;
  ids.Add(value.get<int32_t>());
  return true;
}

bool AppendValue(const Json& value,
                 google::protobuf::RepeatedField<float>& numbers) {
  if (!value.is_number() ||
      std::abs(value.get<double>()) > std::numeric_limits<float>::max())
    return false;
  numbers.Add(value.get<float>());
  return true;
}

template <typename Value>
absl::Status ReadList(const Json& record, const std::string& key,
                      google::protobuf::RepeatedField<Value>& values) {
  const char* kind =
      std::is_integral_v<Value> ? "a token id" : "a number, finite in FP32";
  if (!record.contains(key)) {
    return InvalidArgument(
        "{} is missing. A rollout has prompt_ids, completion_ids, logprobs and "
        "advantage.",
        key);
  }
  const Json& list = record[key];
  if (!list.is_array()) {
    const bool may_be_one = key == "advantage";
    if (may_be_one && AppendValue(list, values)) return absl::OkStatus();
    return InvalidArgument("{} is {}, but must be {}.", key,
                           Excerpt(list.dump()), may_be_one ? kind : "a list");
  }
  values.Reserve(static_cast<int>(list.size()));
  for (const Json& value : list) {
    if (AppendValue(value, values)) continue;
    return InvalidArgument("{}[{}] is {}, but must be {}.", key, values.size(),
                           Excerpt(value.dump()), kind);
  }
  return absl::OkStatus();
}

absl::Status ParseRollout(const std::string& text, v1::Rollout& rollout) {
  const absl::StatusOr<Json> record = ParseJsonObject(text, "it");
  // Python writes these for values that JSON has no spelling for.
  if (!record.ok() && (text.find("NaN") != std::string::npos ||
                       text.find("Infinity") != std::string::npos))
    return InvalidArgument("it has NaN or Infinity, but must be finite.");
  RETURN_IF_ERROR(record.status());
  RETURN_IF_ERROR(
      ReadList(*record, "prompt_ids", *rollout.mutable_prompt_ids()));
  RETURN_IF_ERROR(
      ReadList(*record, "completion_ids", *rollout.mutable_completion_ids()));
  RETURN_IF_ERROR(ReadList(*record, "logprobs", *rollout.mutable_logprobs()));
  return ReadList(*record, "advantage", *rollout.mutable_advantage());
}

}  // namespace

absl::StatusOr<Rollouts> ReadRolloutFile(const std::string& path) {
  // Any format of JSON records, so that the file's name does not matter.
  ASSIGN_OR_RETURN(RecordReader reader,
                   RecordReader::Open(path, {.format = RecordFormat::kJsonText,
                                             .pipes = Pipes::kAllowed}));
  Rollouts rollouts;
  for (int64_t bytes = 0; bytes <= kMaxRolloutBytes;) {
    ASSIGN_OR_RETURN(const std::optional<RawRecord> record, reader.Next());
    if (!record) return rollouts;
    v1::Rollout& rollout = *rollouts.Add();
    if (const absl::Status status = ParseRollout(record->bytes, rollout);
        !status.ok()) {
      return WithContext(
          fmt::format("{}: rollout {}", PlaceOfRecord(path, record->line),
                      rollouts.size()),
          status);
    }
    bytes += static_cast<int64_t>(rollout.ByteSizeLong());
  }
  return InvalidArgument(
      "{} has more than the {} of rollouts that a step may have. Split it.",
      path, FormatBytes(kMaxRolloutBytes));
}

}  // namespace lockstep
