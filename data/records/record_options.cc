#include "data/records/record_options.h"

#include <array>

#include "data/jinja/python_string.h"

namespace lockstep {
namespace {

struct Part {
  std::string_view name;
  std::optional<std::string> FieldMap::*path;
  RecordFormat format;
};

constexpr Part kParts[] = {
    {"text", &FieldMap::text, RecordFormat::kJsonText},
    {"messages", &FieldMap::messages, RecordFormat::kMessages},
    {"prompt", &FieldMap::prompt, RecordFormat::kPromptCompletion},
    {"completion", &FieldMap::completion, RecordFormat::kPromptCompletion},
    {"instruction", &FieldMap::instruction, RecordFormat::kAlpaca},
    {"input", &FieldMap::input, RecordFormat::kAlpaca},
    {"output", &FieldMap::output, RecordFormat::kAlpaca},
};

absl::Status DoesNotFit(std::string_view part, std::string_view rival) {
  return InvalidArgument("fields.{} does not go with {}. Remove one of them.",
                         part, rival);
}

}  // namespace

std::vector<std::string> FieldMap::Paths() const {
  std::vector<std::string> paths;
  for (const auto& path : {text, messages, prompt, completion, instruction,
                           input, output, system, chosen, rejected}) {
    if (path) paths.push_back(*path);
  }
  return paths;
}

std::string ExtensionOf(const std::string& path) {
  std::string name = ChangeCase(FileName(path), LetterCase::kLower);
  for (const std::string_view suffix : {".gz", ".zst", ".zstd"}) {
    if (name.ends_with(suffix)) name.resize(name.size() - suffix.size());
  }
  const size_t dot = name.rfind('.');
  return dot == std::string::npos ? "" : name.substr(dot);
}

bool IsTableName(const std::string& path) {
  const std::string extension = ExtensionOf(path);
  return extension == ".parquet" || extension == ".arrow" || IsCsvName(path);
}

bool IsCsvName(const std::string& path) {
  const std::string extension = ExtensionOf(path);
  return extension == ".csv" || extension == ".tsv";
}

bool IsJsonName(const std::string& path) {
  const std::string extension = ExtensionOf(path);
  return extension == ".jsonl" || extension == ".ndjson" ||
         extension == ".json";
}

std::string PlaceOfRecord(const std::string& path, int64_t line) {
  return IsTableName(path) ? fmt::format("{}, row {}", path, line)
                           : fmt::format("{}:{}", path, line);
}

std::string_view NameOf(RecordFormat format) {
  constexpr std::array kNames = {
      "auto",     "text",   "json_text",         "messages",
      "sharegpt", "alpaca", "prompt_completion", "input_ids"};
  return kNames[static_cast<size_t>(format)];
}

absl::StatusOr<RecordFormat> ImpliedFormat(const RecordOptions& options) {
  RecordFormat format = options.format;
  std::string_view deciding_part;
  const auto decider = [&] {
    return deciding_part.empty() ? fmt::format("`format: {}`", NameOf(format))
                                 : fmt::format("fields.{}", deciding_part);
  };
  for (const Part& part : kParts) {
    if (!(options.fields.*part.path)) continue;
    if (format == RecordFormat::kAuto) {
      format = part.format;
      deciding_part = part.name;
    }
    const bool names_turns = format == RecordFormat::kShareGpt &&
                             part.format == RecordFormat::kMessages;
    if (format != part.format && !names_turns) {
      return DoesNotFit(part.name, decider());
    }
  }
  if (options.fields.system &&
      (format == RecordFormat::kText || format == RecordFormat::kJsonText)) {
    return DoesNotFit("system", decider());
  }
  return format;
}

}  // namespace lockstep
