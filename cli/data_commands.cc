// `preview` and `tokenize`: data as the model would get it, with no model.
#include <sys/stat.h>

#include <filesystem>

#include "base/machine.h"
#include "base/stopwatch.h"
#include "base/text.h"
#include "base/units.h"
#include "cli/commands.h"
#include "cli/local_devices.h"
#include "cli/local_sizing.h"
#include "cli/terminal.h"
#include "config/data_files.h"
#include "config/defaults.h"
#include "config/distillation.h"
#include "config/hub_dataset.h"
#include "config/job_file.h"
#include "config/resolve.h"
#include "data/job_data.h"
#include "data/rollouts/rollout_file.h"
#include "data/shard_writer.h"
#include "data/teacher_vocabulary.h"
#include "output/output_record.h"
#include "proto/policy_job.h"

namespace lockstep::cli {
namespace {

class TokenizingProgress {
 public:
  TokenizingProgress() = default;
  TokenizingProgress(const TokenizingProgress&) = delete;
  ~TokenizingProgress() { ShowLiveLine(""); }

  absl::Status Show(const std::string& name, double fraction) {
    if (since_shown_.Seconds() < (HasLiveLine() ? 0.1 : 5))
      return absl::OkStatus();
    since_shown_.Lap();
    (HasLiveLine() ? ShowLiveLine : PrintRemark)(
        fmt::format("Tokenizing {:.0f}% of {}", 100 * fraction, name));
    return absl::OkStatus();
  }

 private:
  Stopwatch since_shown_;
};

// A document or example as text, or as ids if there is no tokenizer. Each run
// of trained tokens is in double brackets.
std::string Mark(std::span<const MarkedToken> tokens,
                 const Tokenizer* tokenizer) {
  std::string text;
  std::vector<int32_t> ids;
  for (size_t i = 0; i < tokens.size();) {
    const MarkedToken trained = tokens[i] & kTrained;
    const std::vector<int32_t> previous = ids;
    std::string run;
    for (; i < tokens.size() && (tokens[i] & kTrained) == trained; ++i) {
      ids.push_back(static_cast<int32_t>(tokens[i] & kIdMask));
      run += fmt::format("{}{}", run.empty() ? "" : " ", ids.back());
    }
    // Decoded after the previous run, since a token's text can depend on its
    // place.
    if (tokenizer != nullptr)
      run = tokenizer->Decode(ids).erase(0, tokenizer->Decode(previous).size());
    ids.erase(ids.begin(), ids.begin() + std::ssize(previous));
    text += trained != 0 ? "[[" + run + "]]" : run;
  }
  return Printable(text);
}

absl::Status ShowExamples(const OpenSource& source, const v1::JobSpec& spec,
                          int examples, const Tokenizer* tokenizer) {
  constexpr size_t kMostTokensOfText = 200;
  const int64_t length = RowLengthOf(spec);
  const int64_t wanted = int64_t{examples} * (HoldsPairs(spec) ? 2 : 1);
  int64_t shown = 0;
  for (int64_t sequence = 0; sequence < source.sequences && shown < wanted;
       ++sequence) {
    ASSIGN_OR_RETURN(std::vector<MarkedToken> window,
                     source.stream->Window(sequence, length));
    window[0] &= ~kTrained;
    for (auto begin = window.begin();
         begin != window.end() && shown < wanted;) {
      const auto end = std::find_if(begin + 1, window.end(), [](MarkedToken t) {
        return (t & kStartsDocument) != 0;
      });
      const std::span<const MarkedToken> tokens(std::exchange(begin, end), end);
      const int64_t trained = std::ranges::count_if(
          tokens, [](MarkedToken t) { return (t & kTrained) != 0; });
      if (trained == 0) continue;
      const bool shortened = tokens.size() > kMostTokensOfText &&
                             !(source.counts && source.counts->examples > 0);
      ++shown;
      const std::string title =
          HoldsPairs(spec)
              ? fmt::format("pair {}, {}", sequence + 1,
                            shown % 2 == 1 ? "chosen" : "rejected")
              : fmt::format("example {}, in sequence {}", shown, sequence);
      PrintResult(fmt::format(
          "\n--- {}: {} tokens, {} trained\n{}{}\n", title, tokens.size(),
          trained,
          Mark(shortened ? tokens.first(kMostTokensOfText) : tokens, tokenizer),
          shortened ? " ..." : ""));
    }
  }
  return absl::OkStatus();
}

std::string DescribeSource(const OpenSource& source, const v1::JobSpec& spec) {
  const RowLayout layout = RowLayoutOf(spec.data());
  const int64_t length = layout.sequence_length;
  std::vector<std::vector<std::string>> rows;
  const auto add = [&](const std::string& name, int64_t count) {
    rows.push_back({"  " + name, std::to_string(count)});
  };
  const std::optional<CorpusCounts>& counts = source.counts;
  if (counts)
    add(HoldsPairs(spec)       ? "pairs"
        : counts->examples > 0 ? "examples"
                               : "documents",
        counts->examples + counts->documents);
  add("tokens", counts ? counts->tokens : source.stream->size());
  if (counts) add("trained tokens", counts->trained_tokens);
  if (!HoldsPairs(spec))
    add(fmt::format("sequences of {}", length), source.sequences);
  if (counts && (counts->examples > 0 || !layout.packing)) {
    if (source.layout == RecordLayout::kPacked)
      add("padding tokens", source.sequences * length - counts->tokens);
    add(layout.drops_long_examples ? "too long, and left out"
                                   : "too long, and cut",
        counts->too_long);
  } else {
    add("tokens after the last sequence",
        std::max<int64_t>(
            0, source.stream->size() - 1 - source.sequences * length));
  }
  if (counts) add("nothing to train, and left out", counts->untrained);
  if (counts && counts->bad > 0) add("bad, and left out", counts->bad);
  std::string text = FormatTable(rows);
  for (const internal::StoredFile& file : source.files)
    text += fmt::format("  file {}\n", OneLine(file.name()));
  return text;
}

absl::Status ShowData(const Resolution& resolution,
                      const std::optional<Hardware>& hardware, int examples) {
  v1::ResolvedJob job = resolution.job;
  SkipBadRecordsIfReadingChanged(*job.mutable_spec());
  RETURN_IF_ERROR(FetchHubFiles(job, {}, CountRecordsIn).status());
  DataOptions options{.text = TextSettingsOf(job, resolution.model_dir),
                      .threads = UsableCores()};
  RETURN_IF_ERROR(
      CheckTeacherVocabulary(job, options.text, resolution.teacher_dir));
  const auto data = [&]() -> absl::StatusOr<JobData> {
    TokenizingProgress progress;
    options.progress = std::bind_front(&TokenizingProgress::Show, &progress);
    RETURN_IF_ERROR(SizeLocally(job, options, hardware));
    return OpenJobData(job, options);
  }();
  RETURN_IF_ERROR(data.status());
  // Token shards need no tokenizer, but read better through one.
  const bool named = !options.text.tokenizer.empty() ||
                     !options.text.TokenizerFolder().empty();
  std::optional<TextCodec> codec = data->codec;
  if (!codec && named) {
    ASSIGN_OR_RETURN(codec, TextCodec::Open(options.text));
  }

  PrintResult("Trained tokens are [[in double brackets]].\n");
  for (const auto* sources :
       {&data->train_sources, &data->validation_sources}) {
    for (const OpenSource& source : *sources) {
      const bool train = sources == &data->train_sources;
      PrintResult(fmt::format("\n{}: {}\n{}", train ? "train" : "validation",
                              OneLine(source.name),
                              DescribeSource(source, job.spec())));
      if (train)
        RETURN_IF_ERROR(ShowExamples(source, job.spec(), examples,
                                     codec ? codec->tokenizer.get() : nullptr));
    }
  }
  for (const auto* notices : {&resolution.notices, &data->notices}) {
    for (const std::string& notice : *notices)
      PrintResult("\n" + OneLine(notice) + "\n");
  }
  ASSIGN_OR_RETURN(const JobLength job_length,
                   LengthOf(job.spec(), *data->train));
  PrintResult(
      fmt::format("\nThe job trains on {} and validates on {}. It takes {}, "
                  "and its number of epochs is {:.3g}.\n",
                  Plural(data->train->size(), "sequence"),
                  data->validation ? data->validation->size() : 0,
                  Plural(job_length.steps(), "step"),
                  static_cast<double>(job_length.sequences) /
                      static_cast<double>(data->train->size())));
  PrintResult(fmt::format("A step has {}. The learning rate is {}.\n",
                          DescribeBatch(job.spec()),
                          DescribeRates(job.spec())));
  if (job.has_teacher())
    PrintResult(DescribeDistillation(job.spec().training().distill()) + "\n");
  return absl::OkStatus();
}

// Tokens give away their text, so a shard is as private as its sources.
void NarrowUmaskTo(const std::vector<std::string>& paths) {
  mode_t mask = umask(0);
  for (const std::string& path : paths) {
    struct stat facts {};
    if (stat(path.c_str(), &facts) != 0 || !S_ISREG(facts.st_mode)) continue;
    if ((facts.st_mode & S_IRGRP) == 0) mask |= S_IRWXG;
    if ((facts.st_mode & S_IROTH) == 0) mask |= S_IRWXO;
  }
  umask(mask);
}

absl::Status ShowRollouts(const Resolution& resolution, const std::string& path,
                          int examples) {
  const v1::JobSpec& spec = resolution.job.spec();
  ASSIGN_OR_RETURN(const Rollouts rollouts, ReadRolloutFile(path));
  RolloutChecker checker(
      {resolution.job.shape().vocab_size(), spec.data().sequence_length()});
  RETURN_IF_ERROR(WithContext(path, checker.Add(rollouts)));
  RETURN_IF_ERROR(WithContext(path, checker.Finish().status()));
  const TextSettings text =
      TextSettingsOf(resolution.job, resolution.model_dir);
  std::optional<TextCodec> codec;
  if (!text.tokenizer.empty() || !text.TokenizerFolder().empty()) {
    ASSIGN_OR_RETURN(codec, TextCodec::Open(text));
  }
  PrintResult("Trained tokens are [[in double brackets]].\n");
  int64_t trained = 0;
  for (int i = 0; i < rollouts.size(); ++i) {
    const v1::Rollout& rollout = rollouts[i];
    trained += rollout.completion_ids_size();
    if (i >= examples) continue;
    std::vector<MarkedToken> tokens(rollout.prompt_ids().begin(),
                                    rollout.prompt_ids().end());
    double advantages = 0;
    for (int j = 0; j < rollout.completion_ids_size(); ++j) {
      tokens.push_back(rollout.completion_ids(j) | kTrained);
      advantages += AdvantageAt(rollout, j);
    }
    PrintResult(fmt::format(
        "\n--- rollout {}: {} tokens, {} trained, mean advantage {:.4g}\n{}\n",
        i + 1, tokens.size(), rollout.completion_ids_size(),
        advantages / rollout.completion_ids_size(),
        Mark(tokens, codec ? codec->tokenizer.get() : nullptr)));
  }
  PrintResult(fmt::format("\nThis step trains on {} of {}.\n",
                          Plural(trained, "token"),
                          Plural(rollouts.size(), "rollout")));
  return absl::OkStatus();
}

absl::Status ShowPolicyJob(const Resolution& resolution,
                           const std::string& rollouts, int examples) {
  const v1::JobSpec& spec = resolution.job.spec();
  if (rollouts.empty()) {
    PrintResult(
        "The job reads no data, and trains on the completions that are sent to "
        "it. Add --rollouts FILE to see a step's.\n");
  } else {
    RETURN_IF_ERROR(ShowRollouts(resolution, rollouts, examples));
  }
  PrintResult(fmt::format("It takes {} of {}. The learning rate is {}.\n",
                          Plural(spec.training().steps(), "step"),
                          DescribeBatch(spec), DescribeRates(spec)));
  return absl::OkStatus();
}

absl::Status WriteShard(const Corpus& corpus,
                        const TokenizeArguments& arguments) {
  const Stopwatch stopwatch;
  ASSIGN_OR_RETURN(const TextCodec codec,
                   TextCodec::Open({.tokenizer = arguments.tokenizer}));
  TokenizingProgress progress;
  ASSIGN_OR_RETURN(const ShardCounts counts,
                   WriteTokenShard(corpus, codec, arguments.output,
                                   UsableCores(), [&](double fraction) {
                                     return progress.Show("the files",
                                                          fraction);
                                   }));
  PrintRemark(fmt::format(
      "Wrote {} from {} to {} in {}.", Plural(counts.tokens, "token"),
      Plural(counts.documents, "document"), arguments.output,
      FormatSeconds(stopwatch.Seconds())));
  for (const std::string& notice : counts.findings.Notices(corpus.paths))
    PrintRemark(notice);
  if (counts.empty_documents > 0)
    PrintRemark(fmt::format("Left out {}.",
                            Plural(counts.empty_documents, "empty document")));
  return absl::OkStatus();
}

}  // namespace

absl::Status Preview(const JobArguments& job, int examples,
                     const std::string& rollouts) {
  ASSIGN_OR_RETURN(JobFile file, JobFile::Read(job.file, job.overrides));
  // A job for GPUs can be previewed on a machine that has none.
  std::optional<Hardware> hardware;
  if (!file.spec().data().has_sequence_length()) {
    if (absl::StatusOr<Hardware> local = LocalHardware(file); local.ok())
      hardware = *std::move(local);
  }
  ASSIGN_OR_RETURN(const Resolution resolution,
                   ResolveJobFile(file, ResolveFor::kTraining));
  if (TakesRollouts(resolution.job.spec()))
    return AsFailure(ShowPolicyJob(resolution, rollouts, examples));
  if (!rollouts.empty())
    return InvalidArgument("--rollouts applies only with `objective: policy`.");
  return AsFailure(ShowData(resolution, hardware, examples));
}

absl::Status Tokenize(const TokenizeArguments& arguments) {
  Corpus corpus{.options = {.pipes = Pipes::kAllowed}};
  if (!arguments.text_field.empty())
    corpus.options.fields.text = arguments.text_field;
  for (const std::string& pattern : arguments.files) {
    ASSIGN_OR_RETURN(
        const DataFiles files,
        FindDataFiles(pattern, kMaxDataFiles, {}, {}, WantedSplit{}));
    for (const std::string& notice : files.notices) PrintRemark(notice);
    corpus.paths.insert(corpus.paths.end(), files.paths.begin(),
                        files.paths.end());
  }
  for (const std::string& path : corpus.paths) {
    std::error_code no_output_yet;
    if (!std::filesystem::equivalent(path, arguments.output, no_output_yet))
      continue;
    return InvalidArgument("--output {} is also an input. Name another file.",
                           arguments.output);
  }
  NarrowUmaskTo(corpus.paths);
  return AsFailure(WriteShard(corpus, arguments));
}

}  // namespace lockstep::cli
