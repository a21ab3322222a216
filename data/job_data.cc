#include "data/job_data.h"

#include <algorithm>
#include <cmath>

#include "absl/strings/str_join.h"
#include "base/checksum.h"
#include "base/text.h"
#include "base/units.h"
#include "data/validation_split.h"
#include "proto/job_models.h"

namespace lockstep {
namespace {

using v1::DataSource;
using Sources = google::protobuf::RepeatedPtrField<DataSource>;
using FileLists = google::protobuf::RepeatedPtrField<v1::ResolvedJob::Files>;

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
      : job_(job),
        length_(RowLengthOf(job.spec())),
        vocab_size_(SharedVocabSizeOf(job)),
        options_(options),
        data_(data) {}

  // Validation keeps a last sequence that is not full, so that every token
  // counts.
  absl::StatusOr<std::vector<OpenSource>> Open(const Sources& sources,
                                               const FileLists& lists,
                                               bool with_tail) {
    // A job reports each validation source's own loss.
    const bool stay_apart =
        std::ranges::any_of(sources, &DataSource::has_weight) ||
        (with_tail && !job_.spec().data().train().empty());
    std::vector<OpenSource> opened;
    for (int i = 0; i < sources.size(); ++i) {
      const SourceSettings settings{job_, sources[i], lists[i]};
      ASSIGN_OR_RETURN(const bool shards, settings.HoldsShards());
      if (!shards || stay_apart || opened.empty() || opened.back().counts) {
        opened.push_back(
            {.name = sources[i].path() + sources[i].hub(),
             .weight = sources[i].has_weight() ? sources[i].weight() : 1});
      } else {
        opened.back().name += ", " + sources[i].path();
        ++opened.back().merged_sources;
      }
      RETURN_IF_ERROR(shards ? AddShards(settings, opened.back())
                             : Tokenize(settings, opened.back()));
    }
    for (OpenSource& source : opened) {
      source.sequences = source.stream->SequenceCount(length_, with_tail);
      if (source.sequences == 0) return TooLittle(source, with_tail);
    }
    return opened;
  }

 private:
  absl::Status AddShards(const SourceSettings& settings,
                         OpenSource& source) const {
    std::vector<TokenFile> files =
        source.stream ? source.stream->files() : std::vector<TokenFile>();
    const auto& paths = settings.files.paths();
    for (int i = 0; i < paths.size(); ++i) {
      ASSIGN_OR_RETURN(const TokenShard shard, settings.OpenShard(paths[i]));
      const TokenFile& file = shard.tokens;
      // A folder lists both halves of a Megatron pair, one after the other.
      if (i > 0 && paths[i] != file.path() && paths[i - 1] == file.path())
        continue;
      if (options_.verify_shards) {
        RETURN_IF_ERROR(file.CheckIds(vocab_size_));
        // With NumPy's header, as version 1 of the output folder has it.
        const bool whole = shard.layout == TokenShard::Layout::kNumPy;
        ASSIGN_OR_RETURN(
            const std::string checksum,
            ChecksumOf(file.file, whole ? file.file.whole() : file.bytes));
        source.files.push_back(Describe(file.path(), checksum));
      }
      files.push_back(file);
    }
    if (!RowLayoutOf(job_.spec().data()).packing) {
      data_.notices.push_back(
          fmt::format("{} is token shards, which do not mark their documents, "
                      "so `packing: false` does not apply to it.",
                      settings.source.path()));
    }
    source.stream = std::make_shared<TokenStream>(std::move(files));
    return absl::OkStatus();
  }

  absl::Status Tokenize(const SourceSettings& settings, OpenSource& source) {
    const Corpus corpus = settings.AsCorpus();
    if (!data_.codec) {
      ASSIGN_OR_RETURN(data_.codec, TextCodec::Open(options_.text));
      if (data_.codec->is_bytes && options_.text.tokenizer.empty()) {
        data_.notices.emplace_back(
            "The model has no tokenizer, so text is read as bytes. Set "
            "data.tokenizer to use another.");
      }
    }
    ASSIGN_OR_RETURN(
        const CachedCorpus cached,
        TokenizeCached(corpus, *data_.codec, RowLayoutOf(job_.spec().data()),
                       options_.threads, [&](double fraction) {
                         return options_.progress
                                    ? options_.progress(source.name, fraction)
                                    : absl::OkStatus();
                       }));
    const CorpusCounts& counts = cached.entry.counts;
    if (counts.largest_id >= vocab_size_) {
      return InvalidArgument(
          "{} gives token id {}, but the model's vocabulary has {} entries. "
          "Use this model's own tokenizer.",
          source.name, counts.largest_id, vocab_size_);
    }
    for (int i = 0; i < std::ssize(corpus.paths); ++i)
      source.files.push_back(
          Describe(settings.FileNameAt(i), cached.checksums[i]));
    source.counts = counts;
    source.index = cached.entry.index;
    source.cache_hold = cached.hold;
    RETURN_IF_ERROR(LayOut(cached.entry, source));
    const std::vector<std::string> notices =
        cached.entry.findings.Notices(corpus.paths);
    if (counts.tokens == 0 && counts.bad + counts.too_long > 0) {
      return InvalidArgument("{} has nothing left to train on. {}", source.name,
                             absl::StrJoin(notices, " "));
    }
    data_.notices.insert(data_.notices.end(), notices.begin(), notices.end());
    return absl::OkStatus();
  }

  absl::Status LayOut(const CacheEntry& entry, OpenSource& source) const {
    source.stream = std::make_shared<TokenStream>(std::vector{entry.tokens});
    if (HoldsPairs(job_.spec()) || !RowLayoutOf(job_.spec().data()).packing) {
      source.layout = RecordLayout::kApart;
    } else if (entry.counts.examples > 0) {
      source.layout = RecordLayout::kPacked;
    } else {
      return absl::OkStatus();
    }
    ASSIGN_OR_RETURN(const auto records, source.ReadRecords());
    source.stream = source.StreamOf(records, length_);
    return absl::OkStatus();
  }

  absl::Status TooLittle(const OpenSource& source, bool with_tail) const {
    if (source.counts && source.counts->tokens == 0 &&
        source.counts->untrained > 0) {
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

  const v1::ResolvedJob& job_;
  int64_t length_;
  int32_t vocab_size_;
  const DataOptions& options_;
  JobData& data_;
};

std::vector<StreamPart> WholeSources(const std::vector<OpenSource>& sources) {
  std::vector<StreamPart> parts;
  parts.reserve(sources.size());
  for (const OpenSource& source : sources)
    parts.push_back({source.name, source.stream, source.sequences});
  return parts;
}

absl::StatusOr<ValidationSplit> SplitData(const v1::JobSpec& spec,
                                          JobData& data) {
  const double fraction = spec.data().validation_fraction();
  if (fraction > 0)
    return HoldOut(data.train_sources, fraction, RowLengthOf(spec));
  ASSIGN_OR_RETURN(const std::vector<std::string> overlaps,
                   NoteOverlaps(data.train_sources, data.validation_sources));
  data.notices.insert(data.notices.end(), overlaps.begin(), overlaps.end());
  ASSIGN_OR_RETURN(const uint64_t fingerprint,
                   FingerprintOf(data.validation_sources));
  return ValidationSplit{WholeSources(data.train_sources),
                         WholeSources(data.validation_sources), fingerprint};
}

// `parts` has one for each source.
std::vector<Pool> PoolsOf(const std::vector<StreamPart>& parts,
                          const std::vector<OpenSource>& sources,
                          bool weighted) {
  std::vector<Pool> pools;
  for (size_t i = 0; i < parts.size(); ++i) {
    if (weighted || pools.empty())
      pools.push_back({.weight = sources[i].weight});
    pools.back().parts.push_back(parts[i]);
  }
  return pools;
}

std::string ReadingChecksum(const std::vector<StreamPart>& parts,
                            const std::vector<OpenSource>& sources,
                            uint64_t held_out) {
  Checksum checksum;
  checksum.Add(std::to_string(held_out));
  for (size_t i = 0; i < parts.size(); ++i) {
    checksum.Add(fmt::format(
        " {} {} {}", parts[i].total, parts[i].stream->size(),
        sources[i].counts.value_or(CorpusCounts()).records_checksum));
  }
  return checksum.Hex();
}

// On a GPU, each shape that a job can have is checked before step 1, which a
// packed job would rarely gain from. `eval` has no job's device.
RowLengths RowLengthsOf(const v1::JobSpec& spec) {
  const v1::ResourcesSpec::Device device = spec.resources().device();
  if (device == v1::ResourcesSpec::DEVICE_CPU) return RowLengths::kAny;
  const bool is_unpacked =
      HoldsPairs(spec) || !RowLayoutOf(spec.data()).packing;
  return device == v1::ResourcesSpec::DEVICE_CUDA && is_unpacked
             ? RowLengths::kFew
             : RowLengths::kFull;
}

// Each part gets one sequence, and shares the rest in proportion to its size.
void ShareLimit(int64_t limit, Pool& pool, std::vector<std::string>& notices) {
  if (limit < std::ssize(pool.parts)) {
    notices.push_back(
        fmt::format("evaluation.max_sequences is {}, so only that many of the "
                    "{} validation sources are used.",
                    limit, pool.parts.size()));
    pool.parts.resize(limit);
  }
  int64_t spare = limit - std::ssize(pool.parts);
  int64_t unserved = pool.size() - std::ssize(pool.parts);
  for (StreamPart& part : pool.parts) {
    const int64_t wanted = part.size() - 1;
    const int64_t share = wanted == 0
                              ? 0
                              : std::llround(static_cast<double>(spare) *
                                             static_cast<double>(wanted) /
                                             static_cast<double>(unserved));
    part.limit = 1 + share;
    spare -= share;
    unserved -= wanted;
  }
}

// A model stops only at a token of its own, which generation_config.json lists.
bool EndsTurnsWithAToken(const TextCodec& codec) {
  std::vector<int32_t> ids;
  Encoder(codec.tokenizer)
      .Encode(codec.chat->end_of_turn(), ids, {})
      .IgnoreError();
  return std::ranges::any_of(ids, [&](int32_t id) {
    return codec.tokenizer->IsAdded(id) || id == codec.tokenizer->end_of_text();
  });
}

void NoteChatSettings(const Value& variables, JobData& data) {
  if (data.has_chats && data.codec->chat_is_fallback) {
    data.notices.emplace_back(
        "The tokenizer has no chat template, so chats use the built-in `plain` "
        "one. Set data.chat_template to use another.");
  }
  if (data.has_chats && !EndsTurnsWithAToken(*data.codec)) {
    data.notices.push_back(fmt::format(
        "The chat template ends a turn with \"{}\", which is not a token of "
        "this tokenizer, so the model will not learn to stop. "
        "Set data.chat_template to `plain`, which ends a turn with EOS.",
        Excerpt(data.codec->chat->end_of_turn())));
  }
  if (data.train_sources.empty()) return;
  for (const Value& key : variables.keys()) {
    const std::string_view name = key.text();
    if (data.has_chats && data.codec->chat->Reads(name)) continue;
    data.notices.push_back(fmt::format(
        "data.template_variables.{} has no effect: {}.", Excerpt(name),
        data.has_chats ? "the chat template does not read it"
                       : "the job trains on no chats"));
  }
}

}  // namespace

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
  NoteChatSettings(options.text.template_variables, data);

  ASSIGN_OR_RETURN(const ValidationSplit split, SplitData(job.spec(), data));
  Dataset::Options order{.sequence_length = RowLengthOf(job.spec()),
                         .vocab_size = SharedVocabSizeOf(job),
                         .row_lengths = RowLengthsOf(job.spec())};
  if (HoldsPairs(job.spec()))
    order.reference_gaps = data.reference_gaps =
        std::make_shared<ReferenceGaps>();
  if (!split.validation.empty()) {
    Pool pool{split.validation};
    const v1::EvaluationSpec& evaluation = job.spec().evaluation();
    Checksum fingerprint;
    fingerprint.Add(std::to_string(split.fingerprint));
    if (evaluation.has_max_sequences() &&
        evaluation.max_sequences() < pool.size()) {
      ShareLimit(evaluation.max_sequences(), pool, data.notices);
      // These then decide which records are used.
      fingerprint.Add(fmt::format(" {} {} {}", evaluation.max_sequences(),
                                  order.sequence_length,
                                  RowLayoutOf(spec).packing));
    }
    data.validation_fingerprint = fingerprint.Hex();
    data.validation.emplace(std::vector{std::move(pool)}, order);
  }
  if (spec.train().empty()) return data;
  order.shuffle = spec.shuffle();
  order.seed = job.spec().training().seed();
  const bool weighted =
      std::ranges::any_of(spec.train(), &DataSource::has_weight);
  data.train.emplace(PoolsOf(split.train, data.train_sources, weighted), order);
  data.reading_checksum =
      ReadingChecksum(split.train, data.train_sources,
                      spec.validation_fraction() > 0 ? split.fingerprint : 0);
  return data;
}

bool ReadsOnlyTokenShards(const v1::ResolvedJob& job) {
  const auto all_shards = [&](const Sources& sources, const FileLists& lists) {
    return std::ranges::equal(
        sources, lists, [&](const DataSource& source, const auto& files) {
          return SourceSettings{job, source, files}.HoldsShards().value_or(
              false);
        });
  };
  return all_shards(job.spec().data().train(), job.train_files()) &&
         all_shards(job.spec().data().validation(), job.validation_files());
}

}  // namespace lockstep
