#include "data/records/record_shape.h"

#include <algorithm>

#include "base/text.h"
#include "data/records/preference_data.h"
#include "data/records/record_keys.h"
#include "data/records/token_record.h"

namespace lockstep {
namespace {

struct RecordShape {
  RecordFormat format;
  std::string_view first_key;
  std::string_view last_key;  // The same, if one is enough.
};

constexpr RecordShape kRecordShapes[] = {
    {RecordFormat::kJsonText, "text", "text"},
    {RecordFormat::kMessages, "messages", "messages"},
    {RecordFormat::kShareGpt, "conversations", "conversations"},
    {RecordFormat::kAlpaca, "instruction", "output"},
    {RecordFormat::kPromptCompletion, "prompt", "completion"}};

template <typename Has>
std::vector<RecordFormat> FormatsWith(const Has& has) {
  std::vector<RecordFormat> fits;
  for (const RecordShape& shape : kRecordShapes) {
    if (has(shape.first_key) && has(shape.last_key))
      fits.push_back(shape.format);
  }
  return fits;
}

// The format of a record that has its keys but lacks a value. One that is half
// filled wins, since a table may have columns for several.
std::optional<RecordFormat> FormatWithNulls(const Value& record) {
  std::optional<RecordFormat> format;
  for (const auto& [candidate, first, last] : kRecordShapes) {
    if (!record[first].is_defined() || !record[last].is_defined()) continue;
    if (!format || record[first].has_value() || record[last].has_value())
      format = candidate;
  }
  return format;
}

}  // namespace

absl::StatusOr<RecordFormat> DetectFormat(const Value& record) {
  const auto has = [&](std::string_view key) {
    return record[key].has_value();
  };
  const std::vector<RecordFormat> fits = FormatsWith(has);
  // Ids with no mask say no more than the text beside them.
  if (has("input_ids") && (fits.empty() || HasTokenMask(record)))
    return RecordFormat::kTokenIds;
  if (fits.size() == 1) return fits[0];
  if (fits.size() > 1) {
    std::vector<std::string> names(fits.size());
    std::ranges::transform(fits, names.begin(), NameOf);
    return InvalidArgument(
        "the record could be {}: {}. Set the source's `format` to the one you "
        "mean.",
        ListAlternatives(names), RecordKeys(record).Describe());
  }
  RETURN_IF_ERROR(RefuseWholeTable(record));
  if (has("chosen")) {
    return WithFoundPairs(InvalidArgument(
        "the record has `chosen`, which is preference (DPO) data. Set "
        "training.objective to dpo. Or, to train on "
        "the chosen answers alone, map them under the source's `fields`."));
  }
  if (const auto format = FormatWithNulls(record)) return *format;
  return InvalidArgument(
      "the record has no known shape: {}. It needs text, messages, "
      "conversations, instruction and output, prompt and completion, or "
      "input_ids. Map other names under the source's `fields`.",
      RecordKeys(record).Describe());
}

bool FitsSomeFormat(const std::function<bool(std::string_view key)>& has) {
  return !FormatsWith(has).empty() || has("input_ids") ||
         (has("chosen") && has("rejected"));
}

absl::Status RefuseWholeTable(const Value& record) {
  const auto is_column = [](const Value& column) {
    return column.is_dict() && column.Truth() &&
           column.keys()[0].text().find_first_not_of("0123456789") ==
               std::string_view::npos;
  };
  if ((record.Truth() && std::ranges::all_of(record.items(), is_column)) ||
      (record["columns"].is_list() && record["data"].is_list())) {
    return InvalidArgument(
        "this object is a whole table, as pandas' `to_json` writes one. Call "
        "that with orient=\"records\".");
  }
  for (const std::string_view key :
       {"data", "examples", "items", "records", "rows", "train"}) {
    const Value& list = record[key];
    if (!list.is_list() || !list.Truth()) continue;
    const auto has = [&](std::string_view part) {
      return list.items()[0][part].is_defined();
    };
    if (FitsSomeFormat(has)) {
      return InvalidArgument(
          "this object wraps the list of records, under \"{0}\". Unwrap them: "
          "`jq -c '.{0}[]'`.",
          key);
    }
  }
  return absl::OkStatus();
}

}  // namespace lockstep
