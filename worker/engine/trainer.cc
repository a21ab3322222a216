#include "worker/engine/trainer.h"

#include <algorithm>
#include <set>

#include "worker/engine/transformer.h"
#include "worker/engine/worker_plan.h"

namespace lockstep {

absl::StatusOr<std::unique_ptr<Trainer>> Trainer::Create(
    const v1::ResolvedJob& job, Device& device, Communicator& communicator,
    std::function<bool()> stop_requested, ShardGroups groups) {
  if (WorkloadOf(job.spec()).has_shard_groups() != (groups.group != nullptr))
    return absl::InternalError("The shard groups are not the job's.");
  std::unique_ptr<Trainer> trainer(new Trainer(
      job.spec(), device, communicator, std::move(stop_requested), groups));
  RETURN_IF_ERROR(trainer->Allocate(job));
  if (trainer->work_.on_gpu) RETURN_IF_ERROR(trainer->WarmUp(job.spec()));
  return trainer;
}

Trainer::Trainer(const v1::JobSpec& spec, Device& device,
                 Communicator& communicator,
                 std::function<bool()> stop_requested, ShardGroups groups)
    : work_(WorkloadOf(spec)),
      overlaps_(work_.workers > 1 && spec.tuning().overlap()),
      stop_requested_(std::move(stop_requested)),
      streams_(device, communicator, groups) {}

absl::Status Trainer::Allocate(const v1::ResolvedJob& job) {
  auto description = std::make_unique<const ModelDescription>(job);
  WorkerPlan plan(*description, work_);
  objective_ = std::move(plan.objective);
  if (plan.teacher) {
    ASSIGN_OR_RETURN(
        teacher_,
        Teacher::Create(description->teacher, work_, *std::move(plan.teacher),
                        job.spec().tuning().overlap(), streams_));
  }
  ASSIGN_OR_RETURN(
      model_, ModelInstance::Create(std::move(description), work_,
                                    std::move(plan.memory),
                                    job.spec().tuning().overlap(), streams_));
  if (teacher_) model_->context().UseTeacher(&teacher_->context());
  const Arena& arena = model_->arena();
  totals_ = arena[arena.plan().totals];
  inputs_ = arena[arena.plan().step_inputs].As<StepInputs>();
  state_ = arena[arena.plan().update_state].As<UpdateState>();
  ASSIGN_OR_RETURN(staging_,
                   streams_.device().AllocateStaging(sizeof(Mailbox)));
  host() = {};
  ASSIGN_OR_RETURN(feeder_,
                   BatchFeeder::Create(arena, work_, *objective_, streams_));
  ASSIGN_OR_RETURN(router_stats_, RouterStats::Create(arena, streams_));
  ASSIGN_OR_RETURN(dropout_, DropoutKeys::Create(arena, work_, streams_));
  ASSIGN_OR_RETURN(
      offloader_, ActivationOffloader::Create(arena.plan(), streams_.device()));
  update_ = std::make_unique<AdamWRule>(job.spec(), model_->layout(),
                                        streams_.compute(), inputs_, state_);
  return streams_.Drain();
}

// Loads the kernels, chooses the algorithms and connects the ranks, so that
// step 1 is as fast as any. It runs on the arena's zeros, and leaves the
// optimizer's state so: with a loss scale of 0, the update is skipped.
absl::Status Trainer::WarmUp(const v1::JobSpec& spec) {
  CommunicationLane& lane = streams_.lane();
  const int64_t global_sequences = spec.training().global_batch_size();
  const int64_t sequences = EvenPart(global_sequences, work_.data_ranks(),
                                     work_.DataRankOf(lane.rank()))
                                .size();
  const bool has_graphs = spec.tuning().cuda_graph();
  if (has_graphs) model_->weights().DeferGathers();
  // Kernels first, and alone: loading one can wait for a running collective.
  lane.SetMuted(true);
  const int64_t passes =
      std::max<int64_t>(1, CeilDiv(sequences, work_.micro_batch_size));
  for (const int64_t micro_batch :
       std::set{sequences / passes, CeilDiv(sequences, passes)}) {
    WarmUpStep({micro_batch});
    // Validation and untrained tokens have kernels of their own.
    WarmUpScoring({micro_batch, BatchFeeder::kParts / 2});
  }
  RETURN_IF_ERROR(streams_.Drain());
  lane.SetMuted(false);
  model_->peers().Connect(model_->arena()[model_->arena().plan().exchange]);
  QueueStep({}, FewPasses());
  model_->weights().AwaitGathers();
  lane.AwaitAll();
  RETURN_IF_ERROR(streams_.Drain());
  if (!has_graphs) return absl::OkStatus();
  graphs_ = std::make_unique<StepGraphs>(
      streams_, model_->weights(), global_sequences,
      [this](BatchFeeder::Shape shape) {
        QueueStep(shape, feeder_->PassesOf(shape));
      });
  // How many rows pairs fill is not known before a batch comes.
  return work_.has_pairs ? absl::OkStatus() : graphs_->Capture({sequences});
}

void Trainer::WarmUpStep(BatchFeeder::Shape shape) {
  QueueStep(shape, FewPasses(), /*shared=*/false);
  if (overlaps_) QueueStep(shape, FewPasses(), /*shared=*/true);
}

absl::Status Trainer::Load(const ParameterSource& start,
                           const UpdateState& state, const SavedState& saved,
                           std::span<const float> fp8_magnitudes) {
  if (teacher_ && !teacher_->is_loaded())
    return absl::InternalError("The teacher has no weights.");
  RETURN_IF_ERROR(model_->fp8().Restore(fp8_magnitudes));
  RETURN_IF_ERROR(model_->Load(start, saved));
  loaded_ = true;
  host().state = state;
  streams_.compute().Copy(&host().state, state_, sizeof(UpdateState));
  // No rank starts the first step's clock before the slowest has loaded.
  RETURN_IF_ERROR(exchange().Barrier());
  model_->weights().AwaitGathers();
  return streams_.Drain();
}

absl::StatusOr<StepResult> Trainer::Step(const Batch& batch,
                                         double learning_rate) {
  StepResult result{.loss_scale = host().state.loss_scale};
  ASSIGN_OR_RETURN(const BatchFeeder::Shape shape,
                   Upload(batch, learning_rate));
  bool replayed = false;
  if (graphs_ && !within_step_) {
    ASSIGN_OR_RETURN(replayed, graphs_->Replay(batch, shape));
  }
  if (!replayed) QueueStep(shape, feeder_->PassesOf(shape));
  RETURN_IF_ERROR(streams_.Drain());

  const Mailbox& outcome = host();
  LossCounts counts = LossCounts::Of(batch);
  counts.terms = outcome.inputs.trained_tokens;
  result.loss = objective_->MeanLoss(outcome.totals, counts);
  result.grad_norm = outcome.state.grad_norm;
  result.skipped = outcome.state.skipped != 0;
  result.stop = outcome.totals.stop_votes > 0;
  std::vector<StreamSpan> spans = std::exchange(spans_of_parts_, {});
  std::ranges::copy(streams_.spans(), std::back_inserter(spans));
  result.times = SumStepTimes(spans);
  objective_->ReportStep(outcome.totals, counts, result.metrics);
  if (router_stats_) router_stats_->Report(result.metrics);
  return result;
}

absl::Status Trainer::Accumulate(const Batch& part) {
  ASSIGN_OR_RETURN(const BatchFeeder::Shape shape,
                   Upload(part, /*learning_rate=*/0));
  QueuePasses(shape, feeder_->PassesOf(shape), /*ends_step=*/false);
  RETURN_IF_ERROR(streams_.Drain());
  std::ranges::copy(streams_.spans(), std::back_inserter(spans_of_parts_));
  return absl::OkStatus();
}

BatchFeeder::Shape Trainer::Feed(const Batch& batch) {
  const BatchFeeder::Shape shape = feeder_->Upload(batch);
  if (teacher_) teacher_->Upload(batch, feeder_->PartOf(batch));
  return shape;
}

absl::StatusOr<BatchFeeder::Shape> Trainer::Upload(const Batch& batch,
                                                   double learning_rate) {
  // Ranks see unequal token counts, so a mean of their means would be biased.
  host().inputs = {.learning_rate = learning_rate,
                   .trained_tokens = static_cast<double>(
                       std::max<int64_t>(1, batch.loss_terms()))};
  // So that a short batch's gradients fit the scales that full ones left.
  host().fp8_loss_scale = host().inputs.trained_tokens;
  const BatchFeeder::Shape shape = Feed(batch);
  // The first of a sequence's workers counts for them all.
  if (const SequencePart part = feeder_->PartOf(batch); router_stats_)
    router_stats_->CountDocuments(
        batch, part.index == 0 ? batch.sequences * part.whole_length : 0);
  // A rank with no rows may still run one of padding.
  if (dropout_)
    dropout_->Upload(
        batch, host().state.updates + 1,
        std::max<int64_t>(1, shape.sequences) * feeder_->LengthOf(shape));
  if (!model_->fp8().needs_calibration()) return shape;
  model_->fp8().Calibrate([&, sample = feeder_->SampleOf(shape)] {
    QueuePasses(sample, feeder_->PassesOf(sample), /*ends_step=*/true);
    model_->weights().EndStep();
  });
  RETURN_IF_ERROR(streams_.Drain());
  return shape;
}

void Trainer::QueueStep(BatchFeeder::Shape shape, int64_t passes,
                        std::optional<bool> shared) {
  QueuePasses(shape, passes, /*ends_step=*/true, shared);
  streams_.compute().BeginPhase("optimizer");
  SumTotalsOverRanks();
  if (router_stats_) router_stats_->Download();
  QueueUpdate();
  streams_.compute().Copy(state_, &host().state, sizeof(UpdateState));
}

void Trainer::QueuePasses(BatchFeeder::Shape shape, int64_t passes,
                          bool ends_step, std::optional<bool> shared) {
  Stream& stream = streams_.compute();
  LayerContext& context = model_->context();
  context.UseOffloader(offloader_.get());
  const bool starts_step = !std::exchange(within_step_, !ends_step);
  if (starts_step) QueueStepStart();
  stream.Copy(&host().inputs, inputs_, sizeof(StepInputs));
  for (int64_t left = passes; left > 0; --left) {
    // Gradients are final only in the last pass, so only it measures them.
    const bool last = ends_step && left == 1;
    model_->gradients().BeginPass(last ? &totals()->gradient_squares : nullptr);
    if (auto micro_batch = feeder_->MicroBatchOf(shape, left)) {
      if (dropout_) micro_batch->dropout_keys = dropout_->Of(*micro_batch);
      // By the pass and not by the bucket, which must not decide the rounding.
      const bool gathering =
          work_.shard_weights ||
          (work_.shard_optimizer && starts_step && left == passes);
      const bool reducing = work_.shard_gradients || last;
      stream.ExpectCollectives(shared.value_or(overlaps_ && gathering));
      QueueForward(*micro_batch);
      stream.ExpectCollectives(shared.value_or(overlaps_ && reducing));
      if (router_stats_) router_stats_->AwaitDocuments();
      objective_->Backward(context, totals(), inputs_, state_);
      BackwardTransformer(context);
      stream.ExpectCollectives(false);
    }
    model_->gradients().EndPass();
  }
}

// The teacher goes first, while the student's updated weights still travel.
void Trainer::QueueForward(const MicroBatch& micro_batch) {
  if (teacher_) teacher_->Forward(micro_batch);
  ForwardTransformer(model_->context(), micro_batch);
}

void Trainer::QueueStepStart() {
  Stream& stream = streams_.compute();
  if (router_stats_) router_stats_->ShareDocuments();
  model_->weights().BeginStep();
  model_->context().fp8().Use(model_->fp8().table());
  if (work_.fp8)
    stream.Copy(&host().fp8_loss_scale, &state_->loss_scale, sizeof(double));
  stream.Run(Zero{totals_});
}

void Trainer::QueueUpdate() {
  const std::vector<BucketShard>& shards = model_->shards();
  update_->BeginStep(&totals()->gradient_squares);
  model_->fp8().Update(state_);
  // In the order that forward needs them, so that it can start on the first
  // while the rest still travel.
  for (int i = static_cast<int>(shards.size()) - 1; i >= 0; --i) {
    update_->Update(shards[i]);
    model_->weights().Updated(i);
  }
  model_->weights().EndStep();
}

void Trainer::QueueScoring(BatchFeeder::Shape shape, int64_t passes) {
  LayerContext& context = model_->context();
  context.UseOffloader(nullptr);
  // As the exported model will run.
  context.fp8().Use(nullptr);
  model_->weights().GatherIfStale();
  streams_.compute().Run(Zero{totals_});
  for (int64_t left = passes; left > 0; --left) {
    if (const auto micro_batch = feeder_->MicroBatchOf(shape, left)) {
      QueueForward(*micro_batch);
      objective_->Score(context, totals());
    }
  }
}

absl::StatusOr<StepTotals> Trainer::Evaluate(const Batch& batch) {
  const BatchFeeder::Shape shape = Feed(batch);
  QueueScoring(shape, feeder_->PassesOf(shape));
  SumTotalsOverRanks();
  RETURN_IF_ERROR(streams_.Drain());
  return host().totals;
}

absl::StatusOr<std::vector<float>> Trainer::RecordScores(const Batch& batch) {
  std::vector<float> scores(objective_->RecordsIn(batch));
  if (scores.empty()) return scores;
  const Tensor all = model_->arena()[objective_->record_scores()];
  RETURN_IF_ERROR(
      model_->Download(all.Cols({0, std::ssize(scores)}), scores.data()));
  return scores;
}

void Trainer::SumTotalsOverRanks() {
  Stream& stream = streams_.compute();
  CommunicationLane& lane = streams_.lane();
  stream.Call([this] {
    host().stop_vote = loaded_ && stop_requested_() ? 1 : 0;
    return absl::OkStatus();
  });
  stream.Copy(&host().stop_vote, &totals()->stop_votes, sizeof(double));
  lane.FollowCompute();
  lane.AllReduce(CommunicationLane::Among::kAll, totals_);
  lane.AwaitAll();
  stream.Copy(totals(), &host().totals, sizeof(StepTotals));
}

}  // namespace lockstep
