#include "plan/step_model.h"

#include <algorithm>
#include <array>
#include <cmath>

#include "plan/hardware.h"

namespace lockstep {
namespace {

class StepPlayer {
 public:
  StepPlayer(const ModelDescription& model, const Workload& work, bool overlap,
             const StepSpeeds& speeds)
      : model_(model),
        work_(work),
        overlap_(overlap),
        speeds_(speeds),
        memory_(model, work),
        all_{speeds.all, work.workers},
        group_{work.has_shard_groups() ? speeds.group : speeds.all,
               work.shard_group},
        replicas_{work.has_shard_groups() ? speeds.replicas : speeds.all,
                  work.replicas()} {
    const StepFlops flops(model, work);
    blocks_forward_seconds_ =
        speeds.forward_seconds * flops.blocks.forward / flops.forward();
    const double blocks_backward =
        speeds.backward_seconds * flops.blocks.backward / flops.backward();
    const double head_backward = speeds.backward_seconds - blocks_backward;
    classifier_seconds_ =
        speeds.forward_seconds - blocks_forward_seconds_ + head_backward;
    Range blocks{memory_.trained.size(), 0};
    for (int i = 0; i < model.shape.layers(); ++i) {
      const Range block = memory_.trained.ExtentOfBlock(i);
      if (block.size() > 0)
        blocks = {std::min(blocks.begin, block.begin),
                  std::max(blocks.end, block.end)};
    }
    const auto share = [](Range part, Range whole) {
      return static_cast<double>(Intersection(part, whole).size()) /
             static_cast<double>(std::max<int64_t>(1, whole.size()));
    };
    for (const BucketBuffers& buffers : memory_.buckets) {
      const Range extent = buffers.bucket.extent;
      buckets_.push_back(
          {.buffers = &buffers,
           .forward_seconds = share(extent, blocks) * blocks_forward_seconds_,
           .backward_seconds = share(extent, blocks) * blocks_backward,
           .update_seconds = share(extent, {0, memory_.trained.size()}) *
                             speeds.update_seconds});
    }
    if (blocks.size() <= 0) {
      // No bucket waits for the blocks, or is ready among them.
      classifier_seconds_ +=
          blocks_backward + (work.shard_weights ? 0 : blocks_forward_seconds_);
    } else if (memory_.buckets.front().bucket.extent.end == blocks.begin) {
      // A head in a bucket of its own leaves before the classifier's last
      // matmul.
      const double matmul = head_backward / 2 *
                            static_cast<double>(memory_.logits.rows) /
                            static_cast<double>(memory_.losses.cols);
      classifier_seconds_ -= matmul;
      buckets_[1].backward_seconds += matmul;
    }
  }

  // The second step, since the first has no gathers left from the one before.
  v1::Plan::StepEstimate Estimate() {
    Step();
    const double start = computed_;
    Step();
    v1::Plan::StepEstimate estimate;
    estimate.set_step_seconds(computed_ - start);
    const double busy =
        static_cast<double>(work_.passes()) *
            (speeds_.forward_seconds + speeds_.backward_seconds) +
        speeds_.update_seconds;
    if (work_.workers > 1)
      estimate.set_exposed_communication_seconds(
          std::max(0.0, estimate.step_seconds() - busy));
    return estimate;
  }

  double WireBytes() {
    Step();
    return std::round(sent_bytes_);
  }

 private:
  struct Ring {
    RingSpeed speed;
    int size;
  };

  struct TimedBucket {
    const BucketBuffers* buffers;
    double forward_seconds;
    double backward_seconds;
    double update_seconds;
    // When its latest collectives end.
    double reduced = 0;
    double gathered = 0;
  };

  struct FetchedBlock {
    int block = -1;
    double arrived = 0;
  };

  void Step() {
    // A job may have any number of passes, and the middle ones are all alike.
    constexpr int64_t kPlayedPasses = 4;
    const int64_t played = std::min(work_.passes(), kPlayedPasses);
    const auto unplayed = static_cast<double>(work_.passes() - played);
    double unplayed_seconds = 0;
    fetched_ = {};
    for (int64_t pass = 1; pass <= played; ++pass) {
      const double start = computed_;
      const double sent_before = sent_bytes_;
      Forward();
      Backward(/*last=*/pass == played);
      if (pass + 1 != played) continue;
      unplayed_seconds = unplayed * (computed_ - start);
      sent_bytes_ += unplayed * (sent_bytes_ - sent_before);
    }
    Await(Send(all_, 2, 0));  // The loss, the norm and the stop flag.
    computed_ += unplayed_seconds;
    for (size_t i = buckets_.size(); i-- > 0;) {
      const BucketBuffers& buffers = *buckets_[i].buffers;
      computed_ += buckets_[i].update_seconds;
      if (buffers.bucket.fetched_with < 0)
        buckets_[i].gathered = Gather(buffers.bucket);
    }
  }

  void Forward() {
    const int layers = model_.shape.layers();
    for (size_t i = buckets_.size(); i-- > 0;) {
      Await(buckets_[i].gathered);
      if (!work_.shard_weights) computed_ += buckets_[i].forward_seconds;
    }
    for (int block = 0; work_.shard_weights && block < layers; ++block) {
      Enter(block, block + 1 < layers ? block + 1 : -1);
      computed_ += blocks_forward_seconds_ / layers;
    }
    computed_ += classifier_seconds_;
  }

  void Backward(bool last) {
    const int first_block = model_.first_backward_block;
    int entered = model_.shape.layers();
    const auto descend_to = [&](int block) {
      while (work_.shard_weights && entered > block) {
        --entered;
        Enter(entered, entered > first_block ? entered - 1 : -1);
      }
    };
    for (TimedBucket& timed : buckets_) {
      const BucketBuffers& buffers = *timed.buffers;
      if (buffers.bucket.fetched_with >= 0)
        descend_to(buffers.bucket.fetched_with);
      if (!buffers.bucket.transient) descend_to(first_block);
      if (buffers.follows >= 0) Await(buckets_[buffers.follows].reduced);
      computed_ += timed.backward_seconds;
      if (!last && buffers.follows < 0) continue;
      const int64_t bytes =
          buffers.bucket.extent.size() *
          (work_.narrow_gradients ? 2 : SizeOf(buffers.gradients.dtype));
      timed.reduced = Send(group_, 1, bytes);
      if (last) timed.reduced = Send(replicas_, 2, bytes / work_.shard_group);
    }
    descend_to(first_block);
  }

  void Enter(int block, int next) {
    for (const int wanted : {block, next}) {
      if (wanted < 0 || fetched_[wanted % 2].block == wanted) continue;
      const int64_t frozen_bytes = memory_.frozen.ExtentOfBlock(wanted).size();
      if (frozen_bytes > 0) Send(group_, 1, frozen_bytes);
      for (const BucketBuffers& buffers : memory_.buckets) {
        if (buffers.bucket.fetched_with == wanted) Gather(buffers.bucket);
      }
      fetched_[wanted % 2] = {wanted, communicated_};
    }
    Await(fetched_[block % 2].arrived);
  }

  double Gather(const Bucket& bucket) {
    return work_.shard_optimizer
               ? Send(group_, 1, bucket.extent.size() * SizeOf(work_.compute))
               : 0;
  }

  // Queues a collective behind the computation so far. Returns when it ends. In
  // a lap, a worker sends all parts of the data but one.
  double Send(const Ring& ring, int laps, int64_t bytes) {
    if (ring.size == 1) return communicated_;
    const double sent =
        laps * static_cast<double>(bytes) * (ring.size - 1) / ring.size;
    sent_bytes_ += sent;
    communicated_ = std::max(communicated_, computed_) +
                    laps * ring.speed.lap_latency_seconds +
                    sent / ring.speed.bytes_per_second;
    if (!overlap_) Await(communicated_);
    return communicated_;
  }

  void Await(double time) { computed_ = std::max(computed_, time); }

  const ModelDescription& model_;
  const Workload& work_;
  const bool overlap_;
  const StepSpeeds& speeds_;
  const MemoryPlan memory_;
  const Ring all_;
  const Ring group_;
  const Ring replicas_;
  std::vector<TimedBucket> buckets_;
  std::array<FetchedBlock, 2> fetched_;
  double blocks_forward_seconds_ = 0;
  double classifier_seconds_ = 0;
  double sent_bytes_ = 0;
  // When each stream ends the work that it has been given.
  double computed_ = 0;
  double communicated_ = 0;
};

}  // namespace

v1::Plan::StepEstimate EstimateStep(const ModelDescription& model,
                                    const Workload& work, bool overlap,
                                    const StepSpeeds& speeds) {
  return StepPlayer(model, work, overlap, speeds).Estimate();
}

StepFlops::StepFlops(const ModelDescription& model, const Workload& work)
    : head(model.HeadFlops()) {
  for (int i = 0; i < model.shape.layers(); ++i) {
    const Flops block = model.BlockFlops(i, work.sequence_length);
    blocks.forward += block.forward;
    blocks.backward += block.backward;
    const TransformerBlock& layers = model.blocks[i];
    const bool is_redone =
        block.backward > 0 && work.recompute == Recompute::kBlocks;
    const bool mlp_is_redone =
        block.backward > 0 && work.recompute == Recompute::kMlp;
    if (is_redone) blocks.backward += block.forward;
    if (mlp_is_redone) blocks.backward += FlopsOf(layers.mlp.layer.in).forward;
    for (const LinearLayer* layer : layers.linear_layers()) {
      const double matmul =
          work.fp8 ? 2 * static_cast<double>(layer->weight->size()) : 0;
      in_fp8.forward += matmul;
      if (block.backward == 0) continue;
      in_fp8.backward +=
          matmul *
          (1 + int{layer->weight->storage == Storage::kTrainable} +
           int{is_redone || (mlp_is_redone && layer == &layers.mlp.layer.in)});
    }
  }
}

UsefulFlops::UsefulFlops(const ModelDescription& model, Workload work,
                         double tokens, double trained_tokens) {
  work.recompute = Recompute::kNone;
  const StepFlops flops(model, work);
  all = tokens * (flops.blocks.forward + flops.blocks.backward) +
        trained_tokens * (flops.head.forward + flops.head.backward);
  in_fp8 = tokens * (flops.in_fp8.forward + flops.in_fp8.backward);
}

double UsefulFlops::PeakGiven(double compute_type_peak) const {
  return compute_type_peak * (all / (all - in_fp8 + in_fp8 / kFp8SpeedUp));
}

double WireBytesPerStep(const ModelDescription& model, const Workload& work) {
  constexpr RingSpeed kAnySpeed{0, 1};
  return StepPlayer(
             model, work, /*overlap=*/true,
             {.all = kAnySpeed, .group = kAnySpeed, .replicas = kAnySpeed})
      .WireBytes();
}

}  // namespace lockstep
