#include "data/job_data.h"

#include <algorithm>
#include <cmath>
#include <map>

#include "base/checksum.h"
#include "base/units.h"

namespace lockstep {
namespace {

using v1::DataSource;
using Sources = google::protobuf::RepeatedPtrField<DataSource>;
using FileLists = google::protobuf::RepeatedPtrField<v1::ResolvedJob::Files>;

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
  return options;
}

absl::StatusOr<bool> HoldsShards(const DataSource& source,
                                 const std::vector<std::string>& paths) {
  if (source.format() > DataSource::FORMAT_AUTO)
    return source.format() == DataSource::FORMAT_TOKENS;
  const auto shard = std::ranges::find_if(paths, IsTokenShardName);
  const auto other = std::ranges::find_if_not(paths, IsTokenShardName);
  if (shard == paths.end() || other == paths.end()) return other == paths.end();
  return InvalidArgument(
      "{} holds both token shards ({}) and other files ({}). Choose one kind "
      "with a glob, such as *.bin.",
      source.path(), *shard, *other);
}

internal::StoredFile Describe(const std::string& path,
                              const std::string& checksum) {
  internal::StoredFile file;
  file.set_name(path);
  file.set_checksum(checksum);
  return file;
}

class SourceOpener {
 public:
  SourceOpener(const v1::ResolvedJob& job, const DataOptions& options,
               JobData& data)
      : length_(job.spec().data().sequence_length()),
        vocab_size_(job.shape().vocab_size()),
        options_(options),
        data_(data) {}

  // Validation keeps a last sequence that is not full, so that every token
  // counts.
  absl::StatusOr<std::vector<OpenSource>> Open(const Sources& sources,
                                               const FileLists& lists,
                                               bool with_tail) {
    const bool weighted = std::ranges::any_of(sources, &DataSource::has_weight);
    std::vector<OpenSource> opened;
    for (int i = 0; i < sources.size(); ++i) {
      const std::vector<std::string> paths(lists[i].paths().begin(),
                                           lists[i].paths().end());
      ASSIGN_OR_RETURN(const bool shards, HoldsShards(sources[i], paths));
      if (!shards || weighted || opened.empty() || opened.back().counts) {
        opened.push_back(
            {.name = sources[i].path(),
             .weight = sources[i].has_weight() ? sources[i].weight() : 1});
      } else {
        opened.back().name += ", " + sources[i].path();
      }
      RETURN_IF_ERROR(shards ? AddShards(paths, opened.back())
                             : Tokenize({paths, RecordOptionsOf(sources[i])},
                                        opened.back()));
    }
    for (OpenSource& source : opened) {
      source.sequences = source.stream->SequenceCount(length_, with_tail);
      if (source.sequences == 0) return TooLittle(source, with_tail);
    }
    return opened;
  }

 private:
  absl::Status AddShards(const std::vector<std::string>& paths,
                         OpenSource& source) const {
    std::vector<TokenFile> files =
        source.stream ? source.stream->files() : std::vector<TokenFile>();
    for (size_t i = 0; i < paths.size(); ++i) {
      ASSIGN_OR_RETURN(const TokenFile file, OpenTokenShard(paths[i]));
      // A folder lists both halves of a Megatron pair, one after the other.
      if (i > 0 && paths[i] != file.path && paths[i - 1] == file.path) continue;
      if (options_.verify_shards) {
        RETURN_IF_ERROR(file.CheckIds(vocab_size_));
        source.files.push_back(
            Describe(file.path, ChecksumOf(file.mapping, file.tokens)));
      }
      files.push_back(file);
    }
    source.stream = std::make_shared<TokenStream>(std::move(files));
    return absl::OkStatus();
  }

  absl::Status Tokenize(const Corpus& corpus, OpenSource& source) {
    if (!data_.codec) {
      ASSIGN_OR_RETURN(data_.codec, TextCodec::Open(options_.text));
      if (data_.codec->is_bytes && options_.text.tokenizer.empty()) {
        data_.notices.emplace_back(
            "The model has no tokenizer, so text is read as bytes. Set "
            "data.tokenizer to use another.");
      }
    }
    ASSIGN_OR_RETURN(const CachedCorpus cached,
                     TokenizeCached(corpus, *data_.codec, length_,
                                    options_.threads, [&](double fraction) {
                                      return options_.progress
                                                 ? options_.progress(
                                                       source.name, fraction)
                                                 : absl::OkStatus();
                                    }));
    const CorpusCounts& counts = cached.counts;
    if (counts.largest_id >= vocab_size_) {
      return InvalidArgument(
          "{} gives token id {}, but the model's vocabulary has {} entries. "
          "Use this model's own tokenizer.",
          source.name, counts.largest_id, vocab_size_);
    }
    for (size_t i = 0; i < corpus.paths.size(); ++i)
      source.files.push_back(Describe(corpus.paths[i], cached.checksums[i]));
    source.stream = std::make_shared<TokenStream>(std::vector{cached.tokens});
    source.counts = counts;
    Report(corpus, counts.cut,
           fmt::format("longer than the sequence length of {}, and cut to it",
                       length_));
    Report(corpus, counts.untrained,
           fmt::format(
               "with nothing to train in the first {} tokens, and left out",
               length_));
    return absl::OkStatus();
  }

  void Report(const Corpus& corpus, const CorpusCounts::Tally& tally,
              std::string_view fate) {
    if (tally.count == 0) return;
    data_.notices.push_back(fmt::format(
        "{} {}; the first is at {}:{}.", Plural(tally.count, "example"), fate,
        corpus.paths[tally.first_file], tally.first_line));
  }

  absl::Status TooLittle(const OpenSource& source, bool with_tail) const {
    if (source.counts && source.counts->tokens == 0 &&
        source.counts->untrained.count > 0) {
      return InvalidArgument(
          "{} has too little data: it is empty, or nothing in the first {} "
          "tokens of its examples is trained. "
          "Check that chats have assistant turns, or raise "
          "data.sequence_length.",
          source.name, length_);
    }
    return InvalidArgument(
        "{} has too little data: {}, where one sequence needs {}. Add data{}.",
        source.name, Plural(source.stream->size(), "token"),
        with_tail ? 2 : length_ + 1,
        with_tail ? "" : ", or lower data.sequence_length");
  }

  int64_t length_;
  int32_t vocab_size_;
  const DataOptions& options_;
  JobData& data_;
};

// One side of the split that holds out `fraction` of each source.
std::vector<Pool> PoolsOf(const std::vector<OpenSource>& sources, bool weighted,
                          double fraction, bool held_out_side) {
  std::vector<Pool> pools;
  for (const OpenSource& source : sources) {
    const int64_t wanted = std::llround(
        std::ceil(fraction * static_cast<double>(source.sequences) - 1e-9));
    const StreamPart part{.stream = source.stream,
                          .total = source.sequences,
                          .held_out = std::min(wanted, source.sequences - 1),
                          .held_out_side = held_out_side};
    if (part.size() == 0) continue;
    if (weighted || pools.empty()) pools.push_back({.weight = source.weight});
    pools.back().parts.push_back(part);
  }
  return pools;
}

}  // namespace

TextSettings TextSettingsOf(const v1::JobSpec& spec,
                            const std::string& model_dir) {
  return {.tokenizer = spec.data().tokenizer(),
          .chat_template = spec.data().chat_template(),
          .model_dir = model_dir,
          .untrained = spec.model().init() == v1::ModelSpec::INIT_RANDOM};
}

absl::StatusOr<JobData> OpenJobData(const v1::ResolvedJob& job,
                                    const DataOptions& options) {
  const v1::DataSpec& spec = job.spec().data();
  JobData data;
  SourceOpener opener(job, options, data);
  ASSIGN_OR_RETURN(
      data.train_sources,
      opener.Open(spec.train(), job.train_files(), /*with_tail=*/false));
  ASSIGN_OR_RETURN(data.validation_sources,
                   opener.Open(spec.validation(), job.validation_files(),
                               /*with_tail=*/true));
  data.has_chats =
      std::ranges::any_of(data.train_sources, [](const OpenSource& source) {
        return source.counts && source.counts->chats > 0;
      });
  if (data.has_chats && data.codec->chat_is_fallback) {
    data.notices.emplace_back(
        "The tokenizer has no chat template, so chats use the built-in `plain` "
        "one. Set data.chat_template to use another.");
  }

  const double fraction = spec.validation_fraction();
  Dataset::Options order{.sequence_length = spec.sequence_length(),
                         .vocab_size = job.shape().vocab_size()};
  std::vector<Pool> held_out =
      fraction > 0 ? PoolsOf(data.train_sources, false, fraction, true)
                   : PoolsOf(data.validation_sources, false, 0, false);
  if (fraction > 0 && held_out.empty()) {
    return InvalidArgument(
        "There is too little data to hold any out. Add data, or remove "
        "data.validation_fraction.");
  }
  if (!held_out.empty()) data.validation.emplace(std::move(held_out), order);
  order.shuffle = spec.shuffle();
  order.seed = job.spec().training().seed();
  const bool weighted =
      std::ranges::any_of(spec.train(), &DataSource::has_weight);
  if (!spec.train().empty())
    data.train.emplace(PoolsOf(data.train_sources, weighted, fraction, false),
                       order);
  return data;
}

absl::StatusOr<JobLength> LengthOf(const v1::JobSpec& spec,
                                   const Dataset& train) {
  const v1::TrainingSpec& training = spec.training();
  const int64_t batch_size = training.global_batch_size();
  if (training.has_epochs()) {
    const double sequences = std::max(
        1.0, std::round(training.epochs() * static_cast<double>(train.size())));
    if (sequences > 1e9 * static_cast<double>(batch_size)) {
      return InvalidArgument(
          "training.epochs is {}, which is over a billion steps. Lower it.",
          training.epochs());
    }
    return JobLength{std::llround(sequences), batch_size};
  }
  if (train.size() < batch_size) {
    return InvalidArgument(
        "{} has too little data: {} of {} tokens, where one step takes {}. Add "
        "data, or lower "
        "training.global_batch_size or data.sequence_length.",
        spec.data().train(0).path(), Plural(train.size(), "sequence"),
        train.sequence_length(), batch_size);
  }
  return JobLength{training.steps() * batch_size, batch_size};
}

bool ReadsOnlyTokenShards(const v1::ResolvedJob& job) {
  const auto all_shards = [](const auto& sources, const auto& files) {
    return std::ranges::equal(
        sources, files, [](const DataSource& source, const auto& found) {
          return HoldsShards(source,
                             {found.paths().begin(), found.paths().end()})
              .value_or(false);
        });
  };
  return all_shards(job.spec().data().train(), job.train_files()) &&
         all_shards(job.spec().data().validation(), job.validation_files());
}

}  // namespace lockstep
