// Workers that share each sequence learn what one worker does.
#include "tests/worker/document_steps.h"
#include "tests/worker/rank_threads.h"
#include "tests/worker/rollout_steps.h"

namespace lockstep {
namespace {

using RankBody = std::function<absl::StatusOr<std::vector<double>>(
    const v1::ResolvedJob&, Device&, Communicator&)>;

std::vector<double> OnAllRanks(const v1::ResolvedJob& job,
                               const RankBody& body) {
  std::vector<std::vector<double>> runs(job.spec().resources().workers());
  OnEachRank(static_cast<int>(runs.size()), /*tree=*/false,
             [&](Device& device, Communicator& communicator) {
               runs[communicator.rank()] =
                   ValueOf(body(job, device, communicator));
             });
  EXPECT_THAT(runs, testing::Each(runs[0]));
  return runs[0];
}

std::string SplitLayout(int degree, int workers, const std::string& tuning,
                        int micro_batch = 2) {
  return fmt::format(
      " resources {{workers: {}}} training {{micro_batch_size: {}}} tuning "
      "{{context_parallel: {} bucket_mib: 0.02 {}}}",
      workers, micro_batch, degree, tuning);
}

// Each of the degrees and shardings, and two groups, of which one has fewer
// passes or none.
std::vector<std::string> SplitLayouts() {
  return {
      SplitLayout(2, 2, "sharding: SHARDING_NONE"),
      SplitLayout(3, 3,
                  "sharding: SHARDING_GRADIENTS recompute: RECOMPUTE_MLP"),
      SplitLayout(4, 4,
                  "sharding: SHARDING_OPTIMIZER shard_group: 4 recompute: "
                  "RECOMPUTE_BLOCKS",
                  3),
      SplitLayout(
          2, 4,
          "sharding: SHARDING_WEIGHTS shard_group: 4 tile_tokens: 16 offload: "
          "OFFLOAD_ACTIVATIONS",
          1),
      SplitLayout(3, 6, "sharding: SHARDING_NONE overlap: false", 1)};
}

struct SplitCase {
  std::string name;
  std::string family;
  std::string changes;
  bool packed = true;
  std::function<void(v1::ResolvedJob&)> alter = [](v1::ResolvedJob&) {};
};

SplitCase PairsCase(const std::string& name,
                    v1::TrainingSpec::Objective objective) {
  return {name, "qwen3", "", false, [objective](v1::ResolvedJob& job) {
            v1::TrainingSpec& training =
                *job.mutable_spec()->mutable_training();
            training.set_objective(objective);
            training.mutable_orpo()->set_beta(0.5);
            training.mutable_simpo()->set_beta(2);
          }};
}

using SplitSequences = testing::TestWithParam<SplitCase>;

INSTANTIATE_TEST_SUITE_P(
    Each, SplitSequences,
    testing::Values(
        SplitCase{"learned_positions", "gpt2", ""},
        SplitCase{"window_and_one_key_head", "mistral", ""},
        SplitCase{"fifteen_heads_in_fives", "qwen3", "", true,
                  [](v1::ResolvedJob& job) {
                    job.mutable_shape()->set_heads(15);
                    job.mutable_shape()->set_key_value_heads(3);
                  }},
        SplitCase{"sinks_and_experts", "gpt_oss",
                  "training {router_balance: 0.1}"},
        SplitCase{"unpacked_experts", "mixtral",
                  "training {router_balance: 0.1}", false},
        SplitCase{"linear_attention", "qwen3_5", ""},
        SplitCase{"unpacked_linear_attention", "qwen3_5_moe_text",
                  "model {lora {rank: 4}} training {router_balance: 0.1}",
                  false},
        SplitCase{"shared_keys", "gemma4_e2b", ""},
        SplitCase{"keys_as_values", "gemma4_a4b",
                  "training {router_balance: 0.1}"},
        SplitCase{"dropout", "llama", "model {lora {rank: 4 dropout: 0.3}}"},
        SplitCase{"unpacked_dropout_and_long_rope", "phi3",
                  "model {lora {rank: 4 dropout: 0.3}}", false},
        SplitCase{"teacher", "llama",
                  fmt::format(R"(training {{objective: OBJECTIVE_DISTILL
                      distill {{teacher {{path: "{}"}} weight: 0.5}}}})",
                              SourcePath("tests/golden/phi3"))},
        PairsCase("orpo", v1::TrainingSpec::OBJECTIVE_ORPO),
        PairsCase("simpo", v1::TrainingSpec::OBJECTIVE_SIMPO)),
    [](const auto& test) { return test.param.name; });

TEST_P(SplitSequences, FollowOneWorker) {
  const SplitCase& given = GetParam();
  const auto train = [&](const std::string& layout) {
    // No degree divides the length.
    v1::ResolvedJob job = TinyJob(
        given.family,
        "data {sequence_length: 37} training {global_batch_size: 3 precision: "
        "PRECISION_FP32} " +
            given.changes + layout);
    given.alter(job);
    return OnAllRanks(job, [&](const auto& own, auto& device, auto& peers) {
      return TrainOnDocuments(own, device, peers, given.packed);
    });
  };
  const std::vector<double> want = train("");
  EXPECT_GT(want[1], 1e-3) << "it has no gradient";
  for (const std::string& layout : SplitLayouts())
    EXPECT_THAT(train(layout),
                testing::Pointwise(testing::DoubleNear(5e-5), want))
        << layout;
}

TEST(SplitRollouts, FollowOneWorker) {
  const auto train = [](const std::string& layout, int rows) {
    return OnAllRanks(AsPolicyJob(TinyJob("mistral",
                                          "data {sequence_length: 25} training "
                                          "{precision: PRECISION_FP32}" +
                                              layout),
                                  rows),
                      [](const auto& job, auto& device, auto& peers) {
                        return TrainOnRollouts(job, device, peers);
                      });
  };
  const std::vector<double> want = train("", 7);
  for (const std::string& layout : SplitLayouts())
    EXPECT_THAT(train(layout, 1),
                testing::Pointwise(testing::DoubleNear(1e-5), want))
        << layout;
}

TEST(SplitSequence, MayBeShorterThanItsWorkersAreMany) {
  const auto train = [](const std::string& layout) {
    return OnAllRanks(
        TinyJob("llama",
                "data {sequence_length: 3} training "
                "{global_batch_size: 2 precision: PRECISION_FP32}" +
                    layout),
        [](const auto& job, auto& device, auto& peers) {
          return TrainOnDocuments(job, device, peers);
        });
  };
  EXPECT_THAT(train(SplitLayout(5, 5, "")),
              testing::Pointwise(testing::DoubleNear(5e-5), train("")));
}

TEST(Gloo, AnAllToAllMovesMoreThanTheSocketsHold) {
  constexpr int kRanks = 3;
  constexpr int64_t kPart = 3'000'000;
  OnEachRank(kRanks, /*tree=*/false, [&](Device& device, Communicator& peers) {
    std::vector<float> out(kRanks * kPart);
    std::vector<float> in(out.size());
    PeerTransfers transfers;
    for (int peer = 0; peer < kRanks; ++peer) {
      std::fill_n(&out[peer * kPart], kPart, 10 * peers.rank() + peer);
      transfers.sends.push_back(
          {peer, Tensor::Dense(&out[peer * kPart], DType::kF32, 1, kPart)});
      transfers.receives.push_back(
          {peer, Tensor::Dense(&in[peer * kPart], DType::kF32, 1, kPart)});
    }
    const auto stream = device.CreateStream(StreamRole::kCommunication);
    peers.AllToAll(transfers, *stream);
    EXPECT_OK(stream->Synchronize());
    for (int peer = 0; peer < kRanks; ++peer)
      EXPECT_EQ(std::ranges::count(in.begin() + peer * kPart,
                                   in.begin() + (peer + 1) * kPart,
                                   10 * peer + peers.rank()),
                kPart);
  });
}

}  // namespace
}  // namespace lockstep
