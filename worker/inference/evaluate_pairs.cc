#include "worker/inference/evaluate_pairs.h"

#include <unistd.h>

#include <algorithm>
#include <cmath>

#include "base/json.h"
#include "base/text.h"
#include "base/units.h"
#include "kernels/loss_terms.h"
#include "proto/preference_job.h"
#include "worker/engine/objective/preference.h"
#include "worker/inference/loaded_model.h"

namespace lockstep {
namespace {

struct AnswerScore {
  double logprob = 0;
  int64_t tokens = 0;
};

struct PairScore {
  double gap() const { return chosen.logprob - rejected.logprob; }

  AnswerScore chosen;
  AnswerScore rejected;
};

AnswerScore ScoreOfAnswer(Range answer, const Batch& batch,
                          const std::vector<float>& token_losses) {
  AnswerScore score;
  for (int64_t i = answer.begin; i < answer.end; ++i) {
    if (batch.data.targets[i] == kNoTarget) continue;
    score.logprob -= token_losses[i];
    ++score.tokens;
  }
  return score;
}

absl::StatusOr<std::vector<PairScore>> ScoreEachPair(
    const internal::InferenceOptions& options, const ModelSource& source,
    const Dataset& pairs, Device& device) {
  // Short pairs share a row, so a batch has room for each to have its own.
  constexpr int64_t kPairsAtOnce = 64;
  const int64_t row = pairs.sequence_length();
  const int64_t batch_size = std::min(kPairsAtOnce, pairs.size());
  const Workload work{.compute = ComputeType(options.precision()),
                      .sequence_length = row,
                      .micro_batch_size = 1,
                      .batch_size = 1,
                      .has_pairs = true};
  ASSIGN_OR_RETURN(
      const auto model,
      LoadedModel::Load(source.weights, source.Describe(), work, device));
  std::vector<int32_t> memory(3 * batch_size * row);
  std::vector<PairScore> scores;
  for (int64_t i = 0; i < CeilDiv(pairs.size(), batch_size); ++i) {
    ASSIGN_OR_RETURN(
        const Batch batch,
        pairs.ReadBatch(Block(pairs.size(), batch_size, i), 0, 1,
                        SequenceArrays::Over(memory.data(), batch_size * row)));
    std::vector<float> losses;
    for (int64_t first = 0; first < batch.sequences * row; first += row) {
      ASSIGN_OR_RETURN(
          const std::vector<float> more,
          model->TokenLosses({.data = batch.data.From(first), .sequences = 1}));
      losses.insert(losses.end(), more.begin(), more.end());
    }
    for (const PreferencePair& pair : batch.pairs) {
      scores.push_back({ScoreOfAnswer(pair.chosen, batch, losses),
                        ScoreOfAnswer(pair.rejected, batch, losses)});
      if (!std::isfinite(scores.back().gap()))
        return FailedPrecondition(
            "A pair's score is NaN or infinite. Check the weights in {}.",
            options.model_dir());
    }
  }
  return scores;
}

// What the model's DPO job started from, if that can be opened as it was then.
std::optional<internal::InferenceOptions> StartingModelOf(
    const v1::JobSpec& job) {
  const v1::ModelSpec& model = job.model();
  const bool is_at_hand = model.hub().empty()
                              ? PathExists(model.path())
                              : model.hub().find('@') != std::string::npos;
  if (!HasReferenceModel(job) || !is_at_hand ||
      model.init() != v1::ModelSpec::INIT_PRETRAINED ||
      model.quantize() == v1::ModelSpec::QUANTIZE_NF4 ||
      !model.add_tokens().empty() ||
      !(model.adapter().empty() || PathExists(model.adapter())))
    return std::nullopt;
  internal::InferenceOptions options;
  options.set_model_dir(model.path() + model.hub());
  if (!model.adapter().empty()) {
    options.set_base(options.model_dir());
    options.set_model_dir(model.adapter());
  }
  return options;
}

std::optional<internal::InferenceOptions> ReferenceFor(
    const internal::EvalTask& task, const ModelSource& model) {
  std::optional<internal::InferenceOptions> options;
  if (!task.reference().empty()) {
    options.emplace().set_model_dir(task.reference());
  } else if (model.job) {
    options = StartingModelOf(*model.job);
  }
  if (options) options->set_precision(task.options().precision());
  return options;
}

absl::StatusOr<ModelSource> OpenReference(
    const internal::InferenceOptions& options, const ModelSource& model,
    int64_t length) {
  ASSIGN_OR_RETURN(ModelSource reference, ModelSource::Open(options));
  if (reference.shape.vocab_size() == model.shape.vocab_size() &&
      reference.shape.max_positions() >= length)
    return reference;
  return InvalidArgument(
      "The reference, {}, has {} tokens and {} positions, but must have the "
      "model's {} tokens and at least {} positions. Name another with "
      "--reference.",
      options.model_dir(), reference.shape.vocab_size(),
      reference.shape.max_positions(), model.shape.vocab_size(), length);
}

double ChosenLoss(const std::vector<PairScore>& scores) {
  AnswerScore all;
  for (const PairScore& score : scores) {
    all.logprob += score.chosen.logprob;
    all.tokens += score.chosen.tokens;
  }
  return -all.logprob / static_cast<double>(all.tokens);
}

// The objective whose loss is reported, if any.
std::optional<v1::TrainingSpec> ObjectiveFor(const ModelSource& model,
                                             bool has_reference) {
  constexpr double kUsualBeta = 0.1;
  if (model.job && HoldsPairs(*model.job) &&
      HasReferenceModel(*model.job) == has_reference)
    return model.job->training();
  if (!has_reference) return std::nullopt;
  v1::TrainingSpec dpo;
  dpo.mutable_dpo()->set_beta(kUsualBeta);
  return dpo;
}

// Each of these two adds to `figures`, and returns the same for people.
std::string AddLikelihoods(const std::vector<PairScore>& scores,
                           Json& figures) {
  const auto count = static_cast<double>(scores.size());
  double chosen = 0;
  double rejected = 0;
  double wins = 0;
  for (const PairScore& score : scores) {
    chosen += score.chosen.logprob;
    rejected += score.rejected.logprob;
    wins += score.gap() > 0 ? 1 : 0;
  }
  const double chosen_loss = ChosenLoss(scores);
  figures.update(Json{{"pairs", scores.size()},
                      {"chosen_logprob", chosen / count},
                      {"rejected_logprob", rejected / count},
                      {"chosen_loss", chosen_loss},
                      {"chosen_is_likelier", wins / count}});
  return fmt::format(
      "log-probability {:.4f} chosen, {:.4f} rejected  over {}\n"
      "the chosen answer is likelier in {:.1f}%, and has a loss of {:.6f} a "
      "token\n",
      chosen / count, rejected / count, Plural(std::ssize(scores), "pair"),
      100 * wins / count, chosen_loss);
}

// `reference` is empty for an objective that has none.
std::string AddRewards(const std::vector<PairScore>& scores,
                       const std::vector<PairScore>& reference,
                       const v1::TrainingSpec& training, Json& figures) {
  const auto count = static_cast<double>(scores.size());
  const auto tokens_of = [](const AnswerScore& answer) {
    return static_cast<float>(std::max<int64_t>(1, answer.tokens));
  };
  double losses = 0;
  double margins = 0;
  double wins = 0;
  for (size_t i = 0; i < scores.size(); ++i) {
    const auto& [chosen, rejected] = scores[i];
    const double before = reference.empty() ? 0 : reference[i].gap();
    const PairTerm term =
        PairTermOf(FormulaOf(training),
                   {.chosen = static_cast<float>(-chosen.logprob),
                    .rejected = static_cast<float>(-rejected.logprob),
                    .gap = static_cast<float>(scores[i].gap() - before),
                    .chosen_tokens = tokens_of(chosen),
                    .rejected_tokens = tokens_of(rejected)});
    losses += term.loss;
    margins += term.margin;
    wins += term.margin > 0 ? 1 : 0;
  }
  const double loss =
      losses / count + SftWeightOf(training) * ChosenLoss(scores);
  const double beta = BetaOf(training);
  figures.update(Json{{"beta", beta},
                      {"loss", loss},
                      {"reward_margin", margins / count},
                      {"reward_accuracy", wins / count}});
  return fmt::format(
      "loss {:.6f}  reward accuracy {:.1f}%  margin {:.4f}  at beta {}\n", loss,
      100 * wins / count, margins / count, beta);
}

}  // namespace

absl::Status EvaluatePairs(const internal::EvalTask& task,
                           const ModelSource& model, const Dataset& pairs,
                           Device& device) {
  const int64_t length = pairs.sequence_length() / 2;
  const std::optional<internal::InferenceOptions> options =
      ReferenceFor(task, model);
  const std::optional<v1::TrainingSpec> objective =
      ObjectiveFor(model, options.has_value());
  std::vector<PairScore> reference_scores;
  if (options) {
    fmt::print(stderr, "Rewards are against {}.\n",
               OneLine(options->model_dir()));
    ASSIGN_OR_RETURN(const ModelSource reference,
                     OpenReference(*options, model, length));
    ASSIGN_OR_RETURN(reference_scores,
                     ScoreEachPair(*options, reference, pairs, device));
  } else if (!objective) {
    fmt::print(stderr,
               "For DPO's loss and rewards, name a model with --reference.\n");
  }
  ASSIGN_OR_RETURN(const std::vector<PairScore> scores,
                   ScoreEachPair(task.options(), model, pairs, device));
  Json figures = {{"sequence_length", length}};
  std::string text = AddLikelihoods(scores, figures);
  if (objective)
    text += AddRewards(scores, reference_scores, *objective, figures);
  return WriteAll(STDOUT_FILENO, task.json() ? figures.dump() + "\n" : text,
                  "standard output");
}

}  // namespace lockstep
