// When gradients travel. The reference device runs work as it is queued, so a
// collective sees exactly how far backward has come.
#include <algorithm>

#include "kernels/reference/reference_device.h"
#include "tests/worker/tiny_job.h"
#include "worker/engine/trainer.h"

namespace lockstep {
namespace {

// Rank 0 of two, whose peer contributes zeros.
class WatchedCommunicator final : public Communicator {
 public:
  int rank() const override { return 0; }
  int size() const override { return 2; }
  void AllReduce(const Tensor& data, Stream& /*stream*/) override {
    if (data.dtype != DType::kF64) on_bucket(data);
  }
  void ReduceScatter(const Tensor& data, Stream& stream) override {
    AllReduce(data, stream);
  }
  void AllGather(const Tensor& /*data*/, Stream& /*stream*/) override {}
  void AllToAll(const PeerTransfers& /*transfers*/,
                Stream& /*stream*/) override {}

  std::function<void(const Tensor&)> on_bucket;
};

struct Traffic {
  int64_t layout_elements = 0;
  int64_t sent_elements = 0;
  int buckets = 0;
  int buckets_before_embedding = 0;
};

// Of one step, on a model whose embedding gets its gradient only as backward
// ends.
Traffic WatchOneStep(const std::string& changes) {
  const v1::ResolvedJob job =
      TinyJob("mistral",
              "resources {workers: 2} tuning {bucket_mib: 0.001} " + changes);
  const auto device = CreateReferenceDevice();
  WatchedCommunicator communicator;
  const auto trainer = ValueOf(
      Trainer::Create(job, *device, communicator, [] { return false; }));
  EXPECT_OK(trainer->Load(RandomParameters(1), {}));
  Traffic traffic{.layout_elements = trainer->model().layout().size()};
  const Tensor embedding = trainer->model().shards().back().gradients.local;
  communicator.on_bucket = [&](const Tensor& bucket) {
    traffic.sent_elements += bucket.size();
    ++traffic.buckets;
    const auto* values = embedding.As<float>();
    traffic.buckets_before_embedding +=
        std::all_of(values, values + embedding.cols,
                    [](float g) { return g == 0; })
            ? 1
            : 0;
  };
  std::vector<int32_t> zeros(3 * 4 * 24);
  EXPECT_OK(trainer->Step({.data = SequenceArrays::Over(zeros.data(), 4 * 24),
                           .sequences = 4,
                           .trained_tokens = 96},
                          0));
  return traffic;
}

TEST(Overlap, EveryBlocksBucketLeavesBeforeBackwardEnds) {
  for (const std::string sharding : {"NONE", "OPTIMIZER", "GRADIENTS"}) {
    const Traffic traffic =
        WatchOneStep("tuning {sharding: SHARDING_" + sharding + "}");
    // The head and four matrices in each of two blocks; then vectors and
    // embedding.
    EXPECT_EQ(traffic.buckets_before_embedding, 9) << sharding;
    EXPECT_EQ(traffic.buckets, 11) << sharding;
  }
}

TEST(Overlap, AccumulationSendsEachGradientOnce) {
  const Traffic traffic = WatchOneStep("training {micro_batch_size: 1}");
  EXPECT_EQ(traffic.sent_elements, traffic.layout_elements);
}

}  // namespace
}  // namespace lockstep
