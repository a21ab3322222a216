// FP8 and the BF16 residual stream on the CPU, through `lockstep run`.

#include "model/safetensors.h"
#include "tests/end_to_end/command.h"

namespace lockstep {
namespace {

class Fp8Job : public JobTest {
 protected:
  Result Train(const std::string& output, Arguments settings) const {
    settings.insert(settings.begin(),
                    {"model.path=" + Golden("gpt2"), "data.sequence_length=32",
                     "training.precision=fp8", Set("output_dir", output)});
    return Run(settings);
  }
};

TEST_F(Fp8Job, LearnsAsBf16DoesAndExportsInBf16) {
  const auto final_loss = [&](const std::string& output,
                              const std::string& setting) {
    EXPECT_TRUE(
        Succeeded(Train(output, {"training.steps=150",
                                 "data.validation=" + Golden("tokens.bin"),
                                 "training.precision=bf16", setting})));
    return Column("validation_loss", output).back();
  };
  const double want = final_loss("bf16", "tuning.residual_dtype=fp32");
  EXPECT_LT(want, 0.6 * Column("loss", "bf16").front());
  EXPECT_NEAR(final_loss("narrow", "tuning.residual_dtype=bf16") / want, 1,
              0.005);
  EXPECT_NEAR(final_loss("fp8", "training.precision=fp8") / want, 1, 0.01);
  for (const char* output : {"narrow", "fp8"})
    EXPECT_NE(Column("loss", output), Column("loss", "bf16"));
  // The first step's scales fit too.
  EXPECT_NEAR(
      Column("grad_norm", "fp8").front() / Column("grad_norm", "bf16").front(),
      1, 0.05);
  for (const auto& [name, tensor] : ValueOf(SafetensorsFile::Open(folder_.Path(
                                                "fp8/model/model.safetensors")))
                                        .tensors)
    EXPECT_EQ(tensor.dtype, "BF16") << name;
}

// The last step has one sequence after steps of 52, and so far larger gradients
// for each token.
TEST_F(Fp8Job, AShortLastBatchDoesNotSaturate) {
  for (const std::string precision : {"bf16", "fp8"})
    ASSERT_TRUE(Succeeded(Train(
        precision, {"training={steps: null, epochs: 1, global_batch_size: 52}",
                    "training.precision=" + precision})));
  ASSERT_EQ(Column("tokens", "fp8").back(), 32);
  EXPECT_NEAR(
      Column("grad_norm", "fp8").back() / Column("grad_norm", "bf16").back(), 1,
      0.05);
}

TEST_F(Fp8Job, EachKindResumesToTheSameBits) {
  int count = 0;
  for (Arguments job : std::vector<Arguments>{
           {"training.micro_batch_size=2", "tuning.residual_dtype=bf16"},
           {"resources.workers=3", "optimizer.state=compact",
            "tuning.sharding=weights"},
           {"resources.workers=2", "model={lora: {}, quantize: nf4}"}}) {
    job.insert(job.end(), {"schedule.kind=constant", "training.steps=3"});
    const std::string name = std::to_string(++count);
    ASSERT_TRUE(Succeeded(Train(name, job)));
    job.back() = "training.steps=9";
    ASSERT_TRUE(Exited(Train(name, job), 0, {"Resuming from step 3"}));
    ASSERT_TRUE(Succeeded(Train(name + " unbroken", job)));
    EXPECT_TRUE(Weights(name) == Weights(name + " unbroken")) << job[0];
  }
}

TEST_F(Fp8Job, WhatItCannotDoIsRefusedWithTheFix) {
  const auto complaint = [&](const Arguments& settings) {
    const Result result = Train("out", settings);
    EXPECT_NE(result.exit_code, 0);
    return result.err;
  };
  EXPECT_TRUE(Mentions(complaint({"data.sequence_length=40"}),
                       {"data.sequence_length is 40", "such as 32"}));
  EXPECT_TRUE(Mentions(complaint({"model.path=" + Golden("llama")}),
                       {"multiples of 16", "one is 44", "Use bf16"}));
  EXPECT_TRUE(Mentions(
      complaint({"training.precision=fp16", "tuning.residual_dtype=bf16"}),
      {"tuning.residual_dtype", "Remove it"}));
}

}  // namespace
}  // namespace lockstep
