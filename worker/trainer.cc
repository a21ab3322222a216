#include "worker/trainer.h"

#include <algorithm>
#include <set>

namespace lockstep {

absl::StatusOr<std::unique_ptr<Trainer>> Trainer::Create(
    const v1::ResolvedJob& job, Device& device, Communicator& communicator,
    std::function<bool()> stop_requested) {
  ASSIGN_OR_RETURN(
      Arena arena,
      Arena::Allocate(device, PlanMemory(job.shape(), WorkloadOf(job.spec()))));
  ASSIGN_OR_RETURN(Memory staging, device.AllocateStaging(sizeof(Mailbox)));
  std::unique_ptr<Trainer> trainer(
      new Trainer(job, device, communicator, std::move(stop_requested),
                  std::move(arena), std::move(staging)));
  ASSIGN_OR_RETURN(Transformer model,
                   Transformer::Create(job.shape(), trainer->layout_,
                                       trainer->work_, trainer->arena_,
                                       trainer->optimizer_, trainer->compute_));
  trainer->model_.emplace(std::move(model));
  if (trainer->work_.on_gpu) RETURN_IF_ERROR(trainer->Rehearse(job.spec()));
  return trainer;
}

Trainer::Trainer(const v1::ResolvedJob& job, Device& device,
                 Communicator& communicator,
                 std::function<bool()> stop_requested, Arena arena,
                 Memory staging)
    : device_(device),
      work_(WorkloadOf(job.spec())),
      overlaps_(work_.workers > 1 && job.spec().tuning().overlap()),
      layout_(job.shape(), work_.workers),
      stop_requested_(std::move(stop_requested)),
      arena_(std::move(arena)),
      batch_(arena_["batch"]),
      totals_(arena_["totals"].Cols({0, sizeof(Totals) / sizeof(double)})),
      inputs_(arena_["step_inputs"].As<StepInputs>()),
      state_(arena_["update_state"].As<UpdateState>()),
      staging_(std::move(staging)),
      host_(*new (staging_.get()) Mailbox{}),
      uploaded_(device.CreateEvent()),
      transfer_(device, StreamRole::kTransfer),
      compute_(device, StreamRole::kCompute),
      lane_(device, compute_, communicator),
      optimizer_(job.spec(),
                 ShardParameters(layout_, work_, arena_, communicator.rank()),
                 arena_["narrow_gradients"], compute_, lane_) {}

// Loads the kernels, chooses the algorithms and connects the ranks, so that
// step 1 is as fast as any. It runs on the arena's zeros, and leaves the
// optimizer's state so: with a loss scale of 0, the update is skipped.
absl::Status Trainer::Rehearse(const v1::JobSpec& spec) {
  const int64_t global_sequences = spec.training().global_batch_size();
  const int64_t sequences =
      EvenPart(global_sequences, work_.workers, lane_.rank()).size();
  if (spec.tuning().cuda_graph()) optimizer_.DeferGathers();
  // Kernels first, and alone: loading one can wait for a running collective.
  lane_.SetMuted(true);
  const int64_t passes =
      std::max<int64_t>(1, CeilDiv(sequences, work_.micro_batch_size));
  for (const int64_t micro_batch :
       std::set{sequences / passes, CeilDiv(sequences, passes)}) {
    QueueStep(micro_batch, /*shared=*/false);
    if (overlaps_) QueueStep(micro_batch, /*shared=*/true);
  }
  RETURN_IF_ERROR(Drain());
  lane_.SetMuted(false);
  QueueStep(0);
  optimizer_.AwaitWeights();
  lane_.AwaitAll();
  RETURN_IF_ERROR(Drain());
  if (!spec.tuning().cuda_graph()) return absl::OkStatus();
  captured_.graph =
      device_.Capture(compute_.native(), lane_.stream().native(), [&] {
        QueueStep(sequences);
        compute_.EndPhase();
      });
  captured_.global_sequences = global_sequences;
  captured_.compute_marks = compute_.TakeMarks();
  captured_.lane_marks = lane_.stream().TakeMarks();
  return Drain();
}

absl::Status Trainer::Load(const OptimizerSources& sources,
                           const UpdateState& state) {
  for (const BucketShard& shard : shards()) {
    RETURN_IF_ERROR(UploadParameters(sources.master, layout_, shard.owned,
                                     shard.master, compute_));
    if (!sources.moment1) continue;
    RETURN_IF_ERROR(UploadParameters(sources.moment1, layout_, shard.owned,
                                     shard.moment1, compute_));
    RETURN_IF_ERROR(UploadParameters(sources.moment2, layout_, shard.owned,
                                     shard.moment2, compute_));
  }
  loaded_ = true;
  host_.state = state;
  compute_.Copy(&host_.state, state_, sizeof(UpdateState));
  optimizer_.RoundMasterWeights();
  // No rank starts the first step's clock before the slowest has loaded.
  return Exchange({}).status();
}

absl::StatusOr<StepResult> Trainer::Step(const Batch& batch,
                                         double learning_rate) {
  const double loss_scale = host_.state.loss_scale;
  // Ranks see unequal token counts, so a mean of their means would be biased.
  host_.inputs = {.learning_rate = learning_rate,
                  .trained_tokens = static_cast<double>(
                      std::max<int64_t>(1, batch.trained_tokens))};
  Upload(batch);
  // By the global count, since all ranks must replay or none.
  if (captured_.graph && batch.global_sequences == captured_.global_sequences) {
    compute_.native().BeginPhase("step graph");
    captured_.graph->Launch();
    compute_.Replay(captured_.compute_marks);
    lane_.stream().Replay(captured_.lane_marks);
    optimizer_.MarkStale();
  } else {
    QueueStep(batch.sequences);
  }
  RETURN_IF_ERROR(Drain());
  return StepResult{.loss = host_.totals.loss_sum / host_.inputs.trained_tokens,
                    .grad_norm = host_.state.grad_norm,
                    .loss_scale = loss_scale,
                    .skipped = host_.state.skipped != 0,
                    .stop = host_.totals.stop_votes > 0,
                    .times = SumStepTimes(spans_)};
}

void Trainer::QueueStep(int64_t sequences, std::optional<bool> shared) {
  auto* totals = totals_.As<Totals>();
  optimizer_.GatherBlocks();
  compute_.Copy(&host_.inputs, inputs_, sizeof(StepInputs));
  compute_.Run(Zero{totals_});
  for (int64_t pass = 0; pass < PassCount(); ++pass) {
    const bool last = pass + 1 == PassCount();
    optimizer_.reducer().BeginPass(last ? &totals->gradient_squares : nullptr);
    if (const auto micro_batch = MicroBatchOf(sequences, pass)) {
      // By the pass and not by the bucket, which must not decide the rounding.
      const bool gathering = work_.shard_optimizer && pass == 0;
      const bool reducing = work_.shard_gradients || last;
      compute_.ExpectCollectives(shared.value_or(overlaps_ && gathering));
      model_->Forward(*micro_batch);
      compute_.ExpectCollectives(shared.value_or(overlaps_ && reducing));
      model_->Backward(&totals->loss_sum, inputs_, state_, optimizer_);
      compute_.ExpectCollectives(false);
    }
    optimizer_.reducer().EndPass();
  }
  compute_.BeginPhase("optimizer");
  SumTotalsOverRanks();
  optimizer_.Update(&totals->gradient_squares, inputs_, state_);
  compute_.Copy(state_, &host_.state, sizeof(UpdateState));
}

absl::StatusOr<EvaluationResult> Trainer::Evaluate(const Batch& batch) {
  Upload(batch);
  optimizer_.GatherIfStale();
  compute_.Run(Zero{totals_});
  for (int64_t pass = 0; pass < PassCount(); ++pass) {
    if (const auto micro_batch = MicroBatchOf(batch.sequences, pass)) {
      model_->Forward(*micro_batch);
      model_->Score(&totals_.As<Totals>()->loss_sum);
    }
  }
  SumTotalsOverRanks();
  RETURN_IF_ERROR(Drain());
  return EvaluationResult{.loss_sum = host_.totals.loss_sum,
                          .stop = host_.totals.stop_votes > 0};
}

absl::StatusOr<std::vector<Trainer::Note>> Trainer::Exchange(const Note& note) {
  optimizer_.GatherIfStale();
  const Tensor table = arena_["exchange"];
  std::vector<Note> notes(table.rows);
  compute_.Copy(note.data(), table.At(lane_.rank()), sizeof(Note));
  lane_.FollowCompute();
  lane_.AllGather(table);
  lane_.AwaitAll();
  RETURN_IF_ERROR(Download(table, notes.data()));
  return notes;
}

absl::Status Trainer::Download(const Tensor& from, void* to) {
  if (!Owns(from)) optimizer_.GatherIfStale();
  optimizer_.AwaitWeights();
  compute_.Begin({.name = "download", .bytes = from.bytes()});
  compute_.Copy(from.data, to, from.bytes());
  return Drain();
}

absl::Status Trainer::BeginTrace() {
  trace_origin_ = device_.CreateTimedEvent();
  compute_.Record(*trace_origin_);
  return Drain();
}

absl::Status Trainer::Drain() {
  RETURN_IF_ERROR(compute_.Synchronize());
  spans_.clear();
  for (TimedStream* stream : {&transfer_, &compute_, &lane_.stream()})
    stream->Collect(trace_origin_.get(), spans_);
  if (trace_origin_) trace_.insert(trace_.end(), spans_.begin(), spans_.end());
  return absl::OkStatus();
}

bool Trainer::Owns(const Tensor& part) const {
  const auto inside = [&](const Tensor& whole) {
    return part.data >= whole.data &&
           part.data + part.bytes() <= whole.data + whole.bytes();
  };
  return !inside(weights()) ||
         std::ranges::any_of(shards(), [&](const BucketShard& shard) {
           return inside(shard.OwnedWeights());
         });
}

// The last call's work is done, so nothing still reads the batch.
void Trainer::Upload(const Batch& batch) {
  const Tensor live = batch_.Cols({0, batch.sequences * work_.sequence_length});
  transfer_.Begin({.name = "upload batch", .bytes = live.bytes()});
  UploadBatch(batch.data, live, transfer_);
  transfer_.Settle();
  transfer_.Record(*uploaded_);
  compute_.Wait(*uploaded_);
}

// None if this rank has too few sequences to need the pass. The empty passes
// come first, so that the last, which sends the gradients, has work to hide
// them.
std::optional<MicroBatch> Trainer::MicroBatchOf(int64_t sequences,
                                                int64_t pass) const {
  const int64_t needed = CeilDiv(sequences, work_.micro_batch_size);
  const int64_t index = pass - (PassCount() - needed);
  if (index < 0) return std::nullopt;
  const Range own = EvenPart(sequences, needed, index);
  const Tensor part = batch_.Cols(
      {own.begin * work_.sequence_length, own.end * work_.sequence_length});
  return MicroBatch::Over(part, work_.sequence_length);
}

void Trainer::SumTotalsOverRanks() {
  compute_.Call([this] {
    host_.stop_vote = loaded_ && stop_requested_() ? 1 : 0;
    return absl::OkStatus();
  });
  compute_.Copy(&host_.stop_vote, &totals_.As<Totals>()->stop_votes,
                sizeof(double));
  lane_.FollowCompute();
  lane_.AllReduce(totals_);
  lane_.AwaitAll();
  compute_.Copy(totals_.data, &host_.totals, sizeof(Totals));
}

}  // namespace lockstep
