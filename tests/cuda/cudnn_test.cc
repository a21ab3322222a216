// The real cuDNN compiles our graphs for GPUs that are only described to it.
// That shows that it accepts them, and nothing about their numbers.
#include "kernels/cuda/attention_parts.h"
#include "kernels/cuda/cudnn_plan.h"
#include "tests/support/status_matchers.h"

namespace lockstep {
namespace {

cuda::CudnnTarget Described(int architecture) {
  const int shared_kib = architecture == 80    ? 163
                         : architecture == 120 ? 99
                                               : 227;
  return {
      .description = fmt::format(
          R"({{"deviceVer": {}, "driverVer": 13000, "deviceName": "described",
      "cudaDeviceId": 0, "pciDeviceId": 0, "multiProcessorCount": 108, "warpSize": 32,
      "maxSharedMemoryPerBlock": 49152, "maxSharedMemoryPerBlockOptin": {},
      "reservedSharedMemoryPerBlock": 1024, "maxRegistersPerSM": 65536,
      "regsPerBlock": 65536, "maxCtasPerSM": 32, "maxThreadsPerBlock": 1024,
      "maxThreadsPerSM": 2048, "maxBlockSize": [1024, 1024, 64],
      "maxGridSize": [2147483647, 65535, 65535], "totalGlobalMem": 85899345920,
      "l2CacheSize": 41943040, "smClockRateKHz": 1410000, "memClockRateKHz": 1593000,
      "isTccDriver": 0, "supportCoopLaunch": 1}})",
          10 * architecture, shared_kib << 10),
      .architecture = architecture};
}

// Laid out as the transformer's is. Plans never look at the memory.
AttentionBackward OpOf(DType dtype, int64_t sequences, int64_t length,
                       int64_t heads, int64_t key_heads, int64_t head_size,
                       int64_t window) {
  static std::byte somewhere;
  const Range q{0, heads * head_size};
  const Range k = Range{0, key_heads * head_size}.Shifted(q.end);
  const Range v = k.Shifted(k.size());
  const int64_t tokens = sequences * length;
  const Tensor qkv = Tensor::Dense(&somewhere, dtype, tokens, v.end);
  const Tensor out = Tensor::Dense(&somewhere, dtype, tokens, q.end);
  return {{qkv.Cols(q),
           qkv.Cols(k),
           qkv.Cols(v),
           {},
           length,
           head_size,
           window,
           out,
           Tensor::Dense(&somewhere, DType::kF32, tokens, heads)},
          out,
          qkv.Cols(q),
          qkv.Cols(k),
          qkv.Cols(v)};
}

class Cudnn : public testing::TestWithParam<int> {
 protected:
  void SetUp() override { ASSERT_OK(cuda::LoadCudnn()); }

  static void ExpectAccepted(const AttentionBackward& op) {
    EXPECT_OK(cuda::CudnnPlan::Forward(op.forward, Described(GetParam())));
    EXPECT_OK(cuda::CudnnPlan::Backward(op, Described(GetParam())));
  }
};

INSTANTIATE_TEST_SUITE_P(Sm, Cudnn, testing::Values(80, 90, 100, 120),
                         testing::PrintToStringParamName());

TEST_P(Cudnn, AcceptsOurGraphs) {
  ExpectAccepted(OpOf(DType::kBF16, 8, 2048, 12, 2, 128, 0));
  ExpectAccepted(OpOf(DType::kF16, 16, 1024, 12, 12, 64, 256));
  EXPECT_TRUE(FailsWith(
      cuda::CudnnPlan::Forward(OpOf(DType::kBF16, 1, 64, 1, 1, 512, 0).forward,
                               Described(GetParam())),
      {"head size"}));
}

TEST_F(Cudnn, NeedsLessWorkspaceForFewerHeads) {
  const AttentionBackward op = OpOf(DType::kBF16, 1, 4096, 32, 8, 128, 0);
  const auto workspace_of = [](const AttentionBackward& part) {
    return ValueOf(cuda::CudnnPlan::Backward(part, Described(90)))
        ->workspace_bytes();
  };
  EXPECT_LT(workspace_of(cuda::CutIntoParts(op, {1, 2})[1]),
            workspace_of(op) / 3);
}

}  // namespace
}  // namespace lockstep
