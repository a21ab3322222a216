#include "worker/engine/objective/preference.h"

#include <algorithm>

#include "proto/preference_job.h"
#include "worker/engine/context/peers.h"
#include "worker/engine/objective/classifier.h"

namespace lockstep {
namespace {

class PreferenceObjective final : public Objective {
 public:
  PreferenceObjective(const Workload& work, MemoryPlan& plan)
      : formula_(FormulaOf(work.training)),
        sft_weight_(SftWeightOf(work.training)),
        parts_(work.context_parallel),
        bounds_(plan.Add(kPart, DType::kI32, work.batch_size, 3)),
        inputs_(plan.Add(kPart, DType::kF32, work.batch_size,
                         PreferenceLoss::kInputCount)),
        scores_(plan.Add(kPart, DType::kF32, PreferenceLoss::kScoreCount,
                         work.batch_size)),
        token_losses_(
            plan.Add(kPart, DType::kF32, 1, parts_ * plan.batch.cols)),
        token_weights_(plan.Add(kPart, DType::kF32, 1, token_losses_.cols)),
        part_weights_(plan.Add(kPart, DType::kF32, 1,
                               parts_ > 1 ? plan.losses.cols : 0)) {}

  int64_t RecordsIn(const Batch& batch) const override {
    return std::ssize(batch.pairs);
  }

  int64_t StagingBytes() const override {
    return bounds_.bytes() + inputs_.bytes();
  }

  // A pair's bounds count the classifier's rows, from the place of their
  // micro-batch's first token.
  void Upload(const Batch& batch, const ClassifierLayout& layout,
              const Arena& arena, std::byte* staging,
              Stream& transfer) const override {
    auto* bounds = reinterpret_cast<int32_t*>(staging);
    auto* inputs = reinterpret_cast<float*>(staging + bounds_.bytes());
    const int32_t* targets = layout.whole_targets;
    const auto trained_in = [&](Range answer) {
      const int64_t untrained =
          std::count(targets + answer.begin, targets + answer.end, kNoTarget);
      return static_cast<float>(
          std::max<int64_t>(1, answer.size() - untrained));
    };
    // The gradient is divided by the pairs, but this term is a mean over
    // tokens.
    const LossCounts counts = LossCounts::Of(batch);
    const auto sft_weight = static_cast<float>(
        sft_weight_ * counts.terms / std::max(1.0, counts.chosen_tokens));
    int64_t i = 0;
    for (const Range micro_batch : layout.micro_batches) {
      const Range part = WholeOf(micro_batch);
      int64_t token = part.begin;
      auto row = static_cast<int32_t>(token);
      const auto row_of = [&](int64_t wanted) {
        for (; token < wanted; ++token)
          row += layout.skips_untrained && targets[token] == kNoTarget ? 0 : 1;
        return row;
      };
      for (; i < RecordsIn(batch) && batch.pairs[i].chosen.begin < part.end;
           ++i) {
        const PreferencePair& pair = batch.pairs[i];
        std::ranges::copy(
            std::array{row_of(pair.chosen.begin), row_of(pair.rejected.begin),
                       row_of(pair.rejected.end)},
            bounds + 3 * i);
        float* own = inputs + PreferenceLoss::kInputCount * i;
        own[PreferenceLoss::kReferenceGap] = pair.reference_gap;
        own[PreferenceLoss::kChosenTokens] = trained_in(pair.chosen);
        own[PreferenceLoss::kRejectedTokens] = trained_in(pair.rejected);
        own[PreferenceLoss::kSftWeight] = sft_weight;
      }
    }
    const Tensor live_bounds = arena[bounds_].Rows({0, i});
    const Tensor live_inputs = arena[inputs_].Rows({0, i});
    transfer.Copy(bounds, live_bounds.data, live_bounds.bytes());
    transfer.Copy(inputs, live_inputs.data, live_inputs.bytes());
  }

  void Score(LayerContext& context, StepTotals* totals) const override {
    Classifier classifier(context);
    ScorePairs(context, classifier, totals);
  }

  void Backward(LayerContext& context, StepTotals* totals,
                const StepInputs* inputs,
                const UpdateState* state) const override {
    Classifier classifier(context);
    const Tensor weights = ScorePairs(context, classifier, totals);
    classifier.Backward({.inputs = inputs, .state = state, .weights = weights});
  }

  Buffer record_scores() const override {
    return scores_.Row(PreferenceLoss::kGap);
  }

  double MeanLoss(const StepTotals& totals,
                  const LossCounts& counts) const override {
    const double of_pairs = totals.loss_sum / counts.terms;
    if (sft_weight_ == 0) return of_pairs;
    return of_pairs + sft_weight_ * ChosenCrossEntropy(totals, counts);
  }

  void ReportStep(const StepTotals& totals, const LossCounts& counts,
                  v1::StepMetrics& metrics) const override {
    const double pairs = counts.terms;
    const auto& sums = totals.objective;
    metrics.set_cross_entropy(ChosenCrossEntropy(totals, counts));
    metrics.set_reward_margin(sums[kMargins] / pairs);
    metrics.set_reward_accuracy(sums[kWins] / pairs);
    metrics.set_chosen_logprob((sums[kGaps] - sums[kAnswerLosses]) / 2 / pairs);
    metrics.set_rejected_logprob(-(sums[kGaps] + sums[kAnswerLosses]) / 2 /
                                 pairs);
  }

  void ReportValidation(const StepTotals& totals, const LossCounts& counts,
                        v1::StepMetrics& metrics) const override {
    v1::StepMetrics means;
    ReportStep(totals, counts, means);
    metrics.set_validation_reward_margin(means.reward_margin());
    metrics.set_validation_reward_accuracy(means.reward_accuracy());
    metrics.set_validation_chosen_logprob(means.chosen_logprob());
    metrics.set_validation_rejected_logprob(means.rejected_logprob());
  }

 private:
  static constexpr MemoryPart kPart = MemoryPart::kActivations;
  // kAnswerLosses is the cross-entropy of both answers.
  enum Total : uint8_t { kMargins, kWins, kAnswerLosses, kGaps };

  static double ChosenCrossEntropy(const StepTotals& totals,
                                   const LossCounts& counts) {
    const auto& sums = totals.objective;
    return (sums[kAnswerLosses] - sums[kGaps]) / 2 /
           std::max(1.0, counts.chosen_tokens);
  }

  // Where a micro-batch lies among the tokens of all parts.
  Range WholeOf(Range own) const {
    return {own.begin * parts_, own.end * parts_};
  }

  // A pair's sums are over all of its tokens, so each of its workers gets every
  // part's losses, and scores it.
  void GatherLosses(const Tensor& own, const Tensor& whole,
                    LayerContext& context) const {
    if (parts_ == 1)
      return context.stream().Copy(own.data, whole.data, own.bytes());
    const int64_t length = context.batch().sequence_length;
    PeerTransfers transfers;
    for (int peer = 0; peer < parts_; ++peer) {
      for (int64_t row = 0; row < own.cols / length; ++row) {
        transfers.sends.push_back(
            {peer, own.Cols(Block(own.cols, length, row))});
        transfers.receives.push_back(
            {peer, whole.Cols(Block(whole.cols, length, row * parts_ + peer))});
      }
    }
    context.peers().AllToAll(std::move(transfers));
  }

  Tensor OwnWeightsOf(const Tensor& whole, LayerContext& context) const {
    if (parts_ == 1) return whole;
    const int64_t length = context.batch().sequence_length;
    const Tensor own =
        context.arena()[part_weights_].Cols({0, whole.cols / parts_});
    const int64_t rows = own.cols / length;
    context.stream().Run(Convert{
        Tensor::Dense(whole.data, whole.dtype, rows, parts_ * length)
            .Cols(Block(parts_ * length, length, context.peers().index())),
        Tensor::Dense(own.data, own.dtype, rows, length)});
    return own;
  }

  // Returns the slope of the loss in each row's cross-entropy.
  //
  // Which pairs a micro-batch holds varies, and a graph's arguments cannot. So
  // each micro-batch scores all the batch's pairs, which costs next to nothing.
  // Those of later ones get stale losses, until their own turn comes.
  Tensor ScorePairs(LayerContext& context, Classifier& classifier,
                    StepTotals* totals) const {
    const Arena& arena = context.arena();
    Stream& stream = context.stream();
    const auto [pairs, first_token, is_last] = context.batch().place;
    const Tensor& losses = classifier.losses();
    const Range rows = WholeOf(Range{0, losses.cols}.Shifted(first_token));
    const Tensor weights = arena[token_weights_].Cols(rows);
    classifier.Score();
    stream.Run(Zero{weights});
    stream.Run(Sum{.in = losses, .total = &totals->objective[kAnswerLosses]});
    if (pairs == 0) return OwnWeightsOf(weights, context);
    GatherLosses(losses, arena[token_losses_].Cols(rows), context);
    const Tensor scores = arena[scores_].Cols({0, pairs});
    stream.Run(PreferenceLoss{.token_losses = arena[token_losses_],
                              .bounds = arena[bounds_].Rows({0, pairs}),
                              .inputs = arena[inputs_].Rows({0, pairs}),
                              .formula = formula_,
                              .scores = scores,
                              .token_weights = arena[token_weights_]});
    if (is_last && (parts_ == 1 || context.peers().index() == 0))
      AddToTotals(scores, totals, stream);
    return OwnWeightsOf(weights, context);
  }

  // One by one, so that no number of pairs calls for a kernel that is not yet
  // loaded.
  static void AddToTotals(const Tensor& scores, StepTotals* totals,
                          Stream& stream) {
    for (int64_t pair = 0; pair < scores.cols; ++pair) {
      for (const auto& [score, total] :
           {std::pair{PreferenceLoss::kLoss, &totals->loss_sum},
            {PreferenceLoss::kMargin, &totals->objective[kMargins]},
            {PreferenceLoss::kIsWin, &totals->objective[kWins]},
            {PreferenceLoss::kGap, &totals->objective[kGaps]}})
        stream.Run(
            Sum{.in = scores.Rows({score, score + 1}).Cols({pair, pair + 1}),
                .total = total});
    }
  }

  const PreferenceLoss::Formula formula_;
  const double sft_weight_;
  const int parts_;  // Of a sequence.
  // PreferenceLoss's operands, for the whole batch.
  const Buffer bounds_;
  const Buffer inputs_;
  const Buffer scores_;
  const Buffer token_losses_;
  const Buffer token_weights_;
  // This worker's of those weights for a micro-batch, if there are several
  // parts.
  const Buffer part_weights_;
};

}  // namespace

PreferenceLoss::Formula FormulaOf(const v1::TrainingSpec& training) {
  using Kind = PreferenceLoss::Kind;
  const auto beta = static_cast<float>(BetaOf(training));
  switch (training.objective()) {
    case v1::TrainingSpec::OBJECTIVE_ORPO:
      return {Kind::kOrpo, beta};
    case v1::TrainingSpec::OBJECTIVE_SIMPO:
      return {Kind::kSimpo, beta, static_cast<float>(training.simpo().gamma())};
    default:
      return {Kind::kDpo, beta};
  }
}

std::unique_ptr<Objective> CreatePreferenceObjective(const Workload& work,
                                                     MemoryPlan& plan) {
  return std::make_unique<PreferenceObjective>(work, plan);
}

}  // namespace lockstep
