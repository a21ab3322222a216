#include "fit/step_model.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <utility>

#include "worker/engine/worker_plan.h"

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
        plan_(model, work),
        memory_(plan_.memory),
        all_{speeds.all, work.workers},
        group_{work.has_shard_groups() ? speeds.group : speeds.all,
               work.shard_group},
        replicas_{work.has_shard_groups() ? speeds.replicas : speeds.all,
                  work.replicas()},
        classifier_seconds_(speeds.classifier_seconds) {
    Range blocks{memory_.trained.size(), 0};
    for (int i = 0; i < model.block_count(); ++i) {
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
           .forward_seconds = share(extent, blocks) * speeds.forward_seconds,
           .backward_seconds = share(extent, blocks) * speeds.backward_seconds,
           .update_seconds = share(extent, {0, memory_.trained.size()}) *
                             speeds.update_seconds});
    }
    if (blocks.size() <= 0) {
      // No bucket waits for the blocks, or is ready among them.
      classifier_seconds_ += speeds.backward_seconds +
                             (work.shard_weights ? 0 : speeds.forward_seconds);
    } else if (memory_.buckets.front().bucket.extent.end == blocks.begin) {
      // A head in a bucket of its own leaves before the last of the three
      // matmuls in the classifier's last chunk.
      const double matmul = speeds.classifier_seconds / 3 *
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
            (speeds_.teacher_seconds + speeds_.forward_seconds +
             speeds_.classifier_seconds + speeds_.backward_seconds) +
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
      if (plan_.teacher) ForwardTeacher();
      Forward();
      computed_ += speeds_.exchange_seconds;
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

  void ForwardTeacher() {
    const int layers = model_.teacher->block_count();
    const auto fetch = [&](int block) {
      return work_.shard_weights && block < layers
                 ? Send(group_, 1,
                        plan_.teacher->frozen.ExtentOfBlock(block).size())
                 : 0;
    };
    double arrived = fetch(0);
    for (int block = 0; block < layers; ++block) {
      Await(std::exchange(arrived, fetch(block + 1)));
      computed_ += speeds_.teacher_seconds / layers;
    }
  }

  void Forward() {
    const int layers = model_.block_count();
    for (size_t i = buckets_.size(); i-- > 0;) {
      Await(buckets_[i].gathered);
      if (!work_.shard_weights) computed_ += buckets_[i].forward_seconds;
    }
    for (int block = 0; work_.shard_weights && block < layers; ++block) {
      Enter(block, block + 1 < layers ? block + 1 : -1);
      computed_ += speeds_.forward_seconds / layers;
    }
    computed_ += classifier_seconds_;
  }

  void Backward(bool last) {
    const int first_block = model_.first_backward_block;
    int entered = model_.block_count();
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
  const WorkerPlan plan_;
  const MemoryPlan& memory_;
  const Ring all_;
  const Ring group_;
  const Ring replicas_;
  std::vector<TimedBucket> buckets_;
  std::array<FetchedBlock, 2> fetched_;
  double classifier_seconds_;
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

double WireBytesPerStep(const ModelDescription& model, const Workload& work) {
  constexpr RingSpeed kAnySpeed{0, 1};
  return StepPlayer(
             model, work, /*overlap=*/true,
             {.all = kAnySpeed, .group = kAnySpeed, .replicas = kAnySpeed})
      .WireBytes();
}

}  // namespace lockstep
