// Predicting one token after another, with the keys and values on the device.
#include "base/random.h"
#include "kernels/reference/reference_device.h"
#include "tests/cuda/emulated_gpu.h"
#include "tests/cuda/gpu_ranks.h"
#include "worker/engine/dry_run.h"
#include "worker/inference/loaded_model.h"

namespace lockstep {
namespace {

using Tokens = std::vector<int32_t>;

std::unique_ptr<LoadedModel> RandomModel(const std::string& family,
                                         Device& device) {
  v1::ModelShape shape = TinyGpuJob(family, "").shape();
  // Enough for attention to tell the keys apart.
  shape.set_initializer_range(0.3);
  return ValueOf(LoadedModel::Load(RandomParameters(1),
                                   ModelDescription::Frozen(shape),
                                   {.compute = DType::kF32,
                                    .sequence_length = 48,
                                    .micro_batch_size = 1,
                                    .batch_size = 1},
                                   device));
}

// A prompt, single tokens, several at once, and then a change further back.
void ExpectLogitsOfWholeSequences(const std::string& family, Device& device) {
  const auto reference = CreateReferenceDevice();
  const auto model = RandomModel(family, device);
  Random random(1);
  Tokens tokens;
  for (const auto& [kept, added] :
       {std::pair{0, 5}, {5, 1}, {6, 1}, {7, 30}, {37, 1}, {20, 2}}) {
    tokens.resize(kept);
    for (int i = 0; i < added; ++i)
      tokens.push_back(static_cast<int32_t>(random.Between(0, 255)));
    EXPECT_THAT(ValueOf(model->Predict(tokens)),
                testing::Pointwise(
                    testing::FloatNear(2e-4),
                    ValueOf(RandomModel(family, *reference)->Predict(tokens))))
        << family << " after " << kept;
  }
}

TEST(CachedDecoding, GivesTheLogitsOfWholeSequences) {
  for (const char* family :
       {"gpt2", "mistral", "gemma3", "gemma4_e4b", "qwen3_5"})
    ExpectLogitsOfWholeSequences(family, *EmulatedGpu());
}

TEST(CachedDecoding, WaitsOnceForEachToken) {
  const auto gpu = EmulatedGpu();
  const auto model = RandomModel("llama", *gpu);
  ASSERT_OK(model->Predict({1, 2, 3}).status());
  harness::ResetCalls();
  ASSERT_OK(model->Predict({1, 2, 3, 4}).status());
  const harness::CallCounts calls = harness::Calls();
  EXPECT_EQ(calls.polled_waits, 1);
  EXPECT_EQ(calls.host_synchronizations + calls.allocations, 0);
}

// The reference, but for a DecodeAttention that sees one key only.
class ShortSightedDevice final : public Device {
 public:
  std::string Description() const override { return "a faulty device"; }
  absl::StatusOr<Memory> Allocate(int64_t bytes) override {
    return real_->Allocate(bytes);
  }
  absl::StatusOr<Memory> AllocateStaging(int64_t bytes) override {
    return real_->AllocateStaging(bytes);
  }
  std::unique_ptr<Stream> CreateStream(StreamRole role) override {
    return std::make_unique<FaultyStream>(real_->CreateStream(role));
  }
  std::unique_ptr<Event> CreateEvent() override { return real_->CreateEvent(); }

 private:
  struct FaultyStream final : DryRunStream {
    explicit FaultyStream(std::unique_ptr<Stream> stream)
        : real(std::move(stream)) {}

    void Run(const Op& op) override {
      Op own = op;
      if (auto* decode = std::get_if<DecodeAttention>(&own)) decode->window = 1;
      real->Run(own);
    }
    void Copy(const void* from, void* to, int64_t bytes) override {
      real->Copy(from, to, bytes);
    }

    std::unique_ptr<Stream> real;
  };

  std::unique_ptr<Device> real_ = CreateReferenceDevice();
};

TEST(CachedDecoding, IsLeftOutWhereItFailsItsSelfTest) {
  ShortSightedDevice device;
  ExpectLogitsOfWholeSequences("llama", device);
}

}  // namespace
}  // namespace lockstep
