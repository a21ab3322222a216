#include "data/source_settings.h"

#include <algorithm>
#include <map>

#include "data/jinja/value_parser.h"
#include "proto/struct_json.h"

namespace lockstep {
namespace {

using v1::DataSource;

RecordOptions RecordOptionsOf(const DataSource& source) {
  static const std::map<DataSource::Format, RecordFormat> kFormats = {
      {DataSource::FORMAT_TEXT, RecordFormat::kText},
      {DataSource::FORMAT_JSON_TEXT, RecordFormat::kJsonText},
      {DataSource::FORMAT_MESSAGES, RecordFormat::kMessages},
      {DataSource::FORMAT_SHAREGPT, RecordFormat::kShareGpt},
      {DataSource::FORMAT_ALPACA, RecordFormat::kAlpaca},
      {DataSource::FORMAT_PROMPT_COMPLETION, RecordFormat::kPromptCompletion}};
  const auto given = [](const std::string& path) {
    return path.empty() ? std::nullopt : std::optional(path);
  };
  const DataSource::Fields& fields = source.fields();
  RecordOptions options;
  if (kFormats.contains(source.format()))
    options.format = kFormats.at(source.format());
  options.fields.text = given(fields.text());
  options.fields.messages = given(fields.messages());
  options.fields.prompt = given(fields.prompt());
  options.fields.completion = given(fields.completion());
  options.fields.instruction = given(fields.instruction());
  options.fields.input = given(fields.input());
  options.fields.output = given(fields.output());
  options.fields.system = given(fields.system());
  options.fields.chosen = given(fields.chosen());
  options.fields.rejected = given(fields.rejected());
  return options;
}

// 0 if it is not given.
int64_t WidthOf(DataSource::Dtype dtype) {
  if (dtype == DataSource::DTYPE_UNSPECIFIED) return 0;
  if (dtype == DataSource::DTYPE_UINT16) return 2;
  return dtype == DataSource::DTYPE_INT64 ? 8 : 4;
}

}  // namespace

TextSettings TextSettingsOf(const v1::ResolvedJob& job,
                            const std::string& model_dir) {
  const v1::JobSpec& spec = job.spec();
  const auto& added = spec.model().add_tokens();
  return {.tokenizer = spec.data().tokenizer(),
          .chat_template = spec.data().chat_template(),
          .template_variables = UnwrapJson(
              Value::String(StructAsJson(spec.data().template_variables()))),
          .model_dir = model_dir,
          .adapter_dir = spec.model().adapter(),
          .untrained = spec.model().init() == v1::ModelSpec::INIT_RANDOM,
          .new_tokens = {job.shape().added_tokens().first_id(),
                         {added.begin(), added.end()}}};
}

RowLayout RowLayoutOf(const v1::DataSpec& data) {
  return {.sequence_length = data.sequence_length(),
          .packing = !data.has_packing() || data.packing(),
          .drops_long_examples =
              data.long_examples() == v1::DataSpec::LONG_EXAMPLES_DROP};
}

int64_t RowLengthOf(const v1::JobSpec& spec) {
  return int64_t{spec.data().sequence_length()} * (HoldsPairs(spec) ? 2 : 1);
}

std::string SourceSettings::FileNameAt(int index) const {
  return files.hub_files().empty()
             ? files.paths(index)
             : files.hub_snapshot() + "/" + files.hub_files(index);
}

absl::StatusOr<bool> SourceSettings::HoldsShards() const {
  if (!source.hub().empty()) return false;
  if (source.format() > DataSource::FORMAT_AUTO)
    return source.format() == DataSource::FORMAT_TOKENS;
  const auto& paths = files.paths();
  const auto shard = std::ranges::find_if(paths, IsTokenShardName);
  const auto other = std::ranges::find_if_not(paths, IsTokenShardName);
  if (other == paths.end()) return true;
  if (shard != paths.end()) {
    return InvalidArgument(
        "{} holds both token shards ({}) and other files ({}). Choose one kind "
        "with a glob, such as *.bin.",
        source.path(), *shard, *other);
  }
  if (WidthOf(source.dtype()) == 0) return false;
  return InvalidArgument(
      "{} has a dtype, but is not named as a token shard is. Add `format: "
      "tokens`, or remove the dtype.",
      source.path());
}

Corpus SourceSettings::AsCorpus() const {
  Corpus corpus{{files.paths().begin(), files.paths().end()},
                RecordOptionsOf(source)};
  corpus.options.skips_bad_records =
      job.spec().data().bad_records() == v1::DataSpec::BAD_RECORDS_SKIP;
  corpus.options.separator = files.separator();
  corpus.options.holds_pairs = HoldsPairs(job.spec());
  if (source.has_max_records()) corpus.max_records = source.max_records();
  return corpus;
}

absl::StatusOr<TokenShard> SourceSettings::OpenShard(
    const std::string& path) const {
  if (source.has_max_records() || HoldsPairs(job.spec()))
    return InvalidArgument(
        "{} is a token shard, which has no records, so neither `max_records` "
        "nor dpo, orpo or simpo can apply. Use the text that it was made "
        "from.",
        path);
  const int64_t width = WidthOf(source.dtype());
  ASSIGN_OR_RETURN(TokenShard shard, OpenTokenShard(path, width));
  if (shard.layout != TokenShard::Layout::kBare || width > 0) return shard;
  ASSIGN_OR_RETURN(const std::string doubt,
                   DoubtUint16(shard.tokens, job.shape().vocab_size()));
  if (doubt.empty()) return shard;
  return InvalidArgument(
      "{} has no header, and {}. Set the source's dtype (for `eval`, "
      "--dtype) to uint16, uint32 or int64.",
      path, doubt);
}

}  // namespace lockstep
