#include <cublasLt.h>

#include <algorithm>
#include <cmath>
#include <functional>
#include <set>
#include <vector>

#include "base/half.h"
#include "base/random.h"
#include "tests/harness/harness_fixture.h"

namespace lockstep::harness {
namespace {

// Sizes that leave partial tiles.
constexpr int kM = 24;
constexpr int kN = 7;
constexpr int kK = 10;
constexpr int kRoom = 256;

// A legal matmul, for tests to vary.
struct Gemm {
  cudaDataType a_type = CUDA_R_32F;
  cudaDataType b_type = CUDA_R_32F;
  cudaDataType d_type = CUDA_R_32F;
  cudaDataType scale_type = CUDA_R_32F;
  cublasComputeType_t compute = CUBLAS_COMPUTE_32F;
  int32_t transpose_a = CUBLAS_OP_N;
  int32_t transpose_b = CUBLAS_OP_N;
  int32_t d_order = CUBLASLT_ORDER_COL;
  int64_t extra_lda = 0;
  int64_t extra_ldc = 0;
  int64_t extra_b_rows = 0;
  uint32_t epilogue = CUBLASLT_EPILOGUE_DEFAULT;
  int32_t bias_type = -1;
  int64_t aux_ld = kM;
  uint32_t a_alignment = 256;
  uint32_t schemes = CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE;
  uint64_t workspace_promised = 0;
  uint64_t workspace_given = 0;
  int m = kM;
  int k = kK;
  const float* a_scale = nullptr;
  float alpha = 1;
  float beta = 0;
  float* a = nullptr;
  float* b = nullptr;
  float* d = nullptr;
  float* bias = nullptr;
  float* aux = nullptr;
  float* workspace = nullptr;
};

class CublasLtTest : public HarnessTest {
 protected:
  CublasLtTest() {
    EXPECT_CUDA(cublasLtCreate(&handle_));
    Random random(1);
    for (std::vector<float>* values : {&a_, &b_}) {
      values->resize(kRoom);
      for (float& value : *values) value = random.Between(-9, 9);
    }
    legal_.a = Upload(a_, stream_);
    legal_.b = Upload(b_, stream_);
    legal_.d = NewOnDevice<float>(kRoom);
  }
  ~CublasLtTest() override { cublasLtDestroy(handle_); }

  // Asks the heuristic, whose answer is left in algorithms_found_, then
  // multiplies.
  cublasStatus_t Multiply(const Gemm& g) {
    cublasLtMatmulDescOpaque_t operation;
    cublasLtMatmulDescInit(&operation, g.compute, g.scale_type);
    const auto set = [&]<typename T>(cublasLtMatmulDescAttributes_t name,
                                     T value) {
      EXPECT_CUDA(
          cublasLtMatmulDescSetAttribute(&operation, name, &value, sizeof(T)));
    };
    set(CUBLASLT_MATMUL_DESC_TRANSA, g.transpose_a);
    set(CUBLASLT_MATMUL_DESC_TRANSB, g.transpose_b);
    set(CUBLASLT_MATMUL_DESC_EPILOGUE, g.epilogue);
    set(CUBLASLT_MATMUL_DESC_BIAS_POINTER, g.bias);
    set(CUBLASLT_MATMUL_DESC_BIAS_DATA_TYPE, g.bias_type);
    set(CUBLASLT_MATMUL_DESC_EPILOGUE_AUX_POINTER, g.aux);
    set(CUBLASLT_MATMUL_DESC_EPILOGUE_AUX_LD, g.aux_ld);
    set(CUBLASLT_MATMUL_DESC_A_SCALE_POINTER, g.a_scale);
    cublasLtMatrixLayoutOpaque_t a, b, c, d;
    const int a_rows = g.transpose_a == CUBLAS_OP_N ? g.m : g.k;
    const int b_rows =
        (g.transpose_b == CUBLAS_OP_N ? g.k : kN) + g.extra_b_rows;
    cublasLtMatrixLayoutInit(&a, g.a_type, a_rows, g.m * g.k / a_rows,
                             a_rows + g.extra_lda);
    cublasLtMatrixLayoutInit(&b, g.b_type, b_rows,
                             g.transpose_b == CUBLAS_OP_N ? kN : g.k, b_rows);
    const int ldd = g.d_order == CUBLASLT_ORDER_COL ? g.m : kN;
    cublasLtMatrixLayoutInit(&c, g.d_type, g.m, kN, ldd + g.extra_ldc);
    cublasLtMatrixLayoutInit(&d, g.d_type, g.m, kN, ldd);
    for (auto* layout : {&c, &d}) {
      cublasLtMatrixLayoutSetAttribute(layout, CUBLASLT_MATRIX_LAYOUT_ORDER,
                                       &g.d_order, 4);
    }
    cublasLtMatmulPreferenceOpaque_t preference;
    cublasLtMatmulPreferenceInit(&preference);
    cublasLtMatmulPreferenceSetAttribute(
        &preference, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, &g.a_alignment,
        4);
    cublasLtMatmulPreferenceSetAttribute(
        &preference, CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK, &g.schemes, 4);
    cublasLtMatmulPreferenceSetAttribute(
        &preference, CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES,
        &g.workspace_promised, 8);
    cublasLtMatmulHeuristicResult_t result;
    algorithms_found_ = -1;
    const cublasStatus_t status = cublasLtMatmulAlgoGetHeuristic(
        handle_, &operation, &a, &b, &c, &d, &preference, 1, &result,
        &algorithms_found_);
    if (status != CUBLAS_STATUS_SUCCESS || algorithms_found_ == 0)
      return status;
    return cublasLtMatmul(handle_, &operation, &g.alpha, g.a, &a, g.b, &b,
                          &g.beta, g.d, &c, g.d, &d, &result.algo, g.workspace,
                          g.workspace_given, stream_);
  }

  // The legal matmul, changed by `change`.
  cublasStatus_t With(const std::function<void(Gemm&)>& change) {
    Gemm gemm = legal_;
    change(gemm);
    return Multiply(gemm);
  }

  std::vector<float> PlainProduct(bool transpose_a = false,
                                  bool transpose_b = false) const {
    std::vector<float> d(kM * kN);
    for (int i = 0; i < kM; ++i) {
      for (int j = 0; j < kN; ++j) {
        for (int k = 0; k < kK; ++k) {
          d[j * kM + i] += a_[transpose_a ? i * kK + k : k * kM + i] *
                           b_[transpose_b ? k * kN + j : j * kK + k];
        }
      }
    }
    return d;
  }

  std::vector<float> Result() { return Download(legal_.d, kM * kN, stream_); }

  void NarrowInputs(cudaDataType type) {
    const auto narrow = [&](const std::vector<float>& values) {
      std::vector<uint16_t> bits(values.size());
      std::ranges::transform(values, bits.begin(),
                             type == CUDA_R_16BF ? FloatToBf16 : FloatToF16);
      return reinterpret_cast<float*>(Upload(bits, stream_));
    };
    legal_.a_type = legal_.b_type = type;
    legal_.a = narrow(a_);
    legal_.b = narrow(b_);
  }

  cublasLtHandle_t handle_ = nullptr;
  std::vector<float> a_, b_;
  Gemm legal_;
  int algorithms_found_ = 0;
};

TEST_F(CublasLtTest, MultipliesEveryTypeAndTransposition) {
  for (const cudaDataType type : {CUDA_R_32F, CUDA_R_16BF, CUDA_R_16F}) {
    if (type != CUDA_R_32F) NarrowInputs(type);
    for (int flags = 0; flags < 4; ++flags) {
      legal_.transpose_a = flags & 1;
      legal_.transpose_b = flags >> 1;
      ASSERT_CUDA(Multiply(legal_));  // Over NaNs at first: beta 0 ignores C.
      EXPECT_EQ(Result(), PlainProduct(flags & 1, flags >> 1));
    }
  }
}

TEST_F(CublasLtTest, AccumulatesInPlaceWithScalarsFrozenAtTheCall) {
  ASSERT_CUDA(Multiply(legal_));
  legal_.alpha = 2;
  legal_.beta = 1;
  ASSERT_CUDA(Multiply(legal_));
  legal_.alpha = legal_.beta = 100;
  std::vector<float> want = PlainProduct();
  for (float& value : want) value *= 3;
  EXPECT_EQ(Result(), want);
}

TEST_F(CublasLtTest, WritesRowOrder) {
  ASSERT_CUDA(With([](Gemm& g) { g.d_order = CUBLASLT_ORDER_ROW; }));
  EXPECT_EQ(Result()[5 * kN + 3], PlainProduct()[3 * kM + 5]);
}

TEST_F(CublasLtTest, RoundsInputsToTf32OnlyWhenAsked) {
  legal_.a = Upload(std::vector(kRoom, 1 + 0x1p-12F), stream_);
  legal_.b = Upload(std::vector(kRoom, 1.0F), stream_);
  ASSERT_CUDA(Multiply(legal_));
  EXPECT_EQ(Result()[0], kK * (1 + 0x1p-12F));
  ASSERT_CUDA(With([](Gemm& g) { g.compute = CUBLAS_COMPUTE_32F_FAST_TF32; }));
  EXPECT_EQ(Result()[0], kK);
}

TEST_F(CublasLtTest, SplitsKInTheOutputTypeUnlessForbidden) {
  // The halves of k sum to 257 and -256, and BF16 cannot hold 257.
  a_.assign(kRoom, 1);
  b_ = {256, 1, 0, 0, 0, -256};
  b_.resize(kRoom);
  NarrowInputs(CUDA_R_16BF);
  legal_.d_type = CUDA_R_16BF;
  const auto* d = reinterpret_cast<uint16_t*>(legal_.d);
  ASSERT_CUDA(Multiply(legal_));
  EXPECT_EQ(Bf16ToFloat(Download(d, 1, stream_)[0]), 1);
  ASSERT_CUDA(
      With([](Gemm& g) { g.schemes = CUBLASLT_REDUCTION_SCHEME_MASK; }));
  EXPECT_EQ(Bf16ToFloat(Download(d, 1, stream_)[0]), 0);
}

TEST_F(CublasLtTest, GeluEpiloguesSaveAndReadTheValueBeforeGelu) {
  const auto gelu = [](double x) {
    return x / 2 *
           (1 + std::tanh(std::sqrt(2 / M_PI) * (x + 0.044715 * x * x * x)));
  };
  legal_.alpha = 1.0F / 64;
  legal_.aux = NewOnDevice<float>(kRoom);
  ASSERT_CUDA(With([](Gemm& g) {
    g.epilogue = CUBLASLT_EPILOGUE_GELU_AUX_BIAS;
    g.bias = g.b;
  }));
  const std::vector<float> forward = Result();
  ASSERT_CUDA(With([](Gemm& g) { g.epilogue = CUBLASLT_EPILOGUE_DGELU; }));
  const std::vector<float> backward = Result();
  const std::vector<float> plain = PlainProduct();
  for (int i = 0; i < kM * kN; ++i) {
    const double x = plain[i] / 64 + b_[i % kM];
    EXPECT_NEAR(forward[i], gelu(x), 1e-5);
    EXPECT_NEAR(backward[i],
                plain[i] / 64 * (gelu(x + 1e-4) - gelu(x - 1e-4)) / 2e-4, 1e-4);
  }
}

TEST_F(CublasLtTest, BiasGradientsOverwrite) {
  legal_.bias = NewOnDevice<float>(kM);
  legal_.transpose_b = CUBLAS_OP_T;
  std::vector<float> of_a(kM), of_b(kN);
  for (int i = 0; i < kM * kK; ++i) of_a[i % kM] += a_[i];
  for (int i = 0; i < kN * kK; ++i) of_b[i % kN] += b_[i];
  ASSERT_CUDA(With([](Gemm& g) { g.epilogue = CUBLASLT_EPILOGUE_BGRADA; }));
  EXPECT_EQ(Download(legal_.bias, kM, stream_), of_a);
  ASSERT_CUDA(With([](Gemm& g) { g.epilogue = CUBLASLT_EPILOGUE_BGRADB; }));
  EXPECT_EQ(Download(legal_.bias, kN, stream_), of_b);
}

constexpr auto kInvalid = CUBLAS_STATUS_INVALID_VALUE;
constexpr auto kUnsupported = CUBLAS_STATUS_NOT_SUPPORTED;

TEST_F(CublasLtTest, RefusesBadTypesAndShapes) {
  EXPECT_REFUSED(With([](Gemm& g) { g.a_type = CUDA_R_16BF; }), kUnsupported,
                 "share a type");
  EXPECT_REFUSED(With([](Gemm& g) { g.d_type = CUDA_R_16BF; }), kUnsupported,
                 "same or FP32");
  EXPECT_REFUSED(With([](Gemm& g) { g.scale_type = CUDA_R_16BF; }),
                 kUnsupported, "scale type");
  EXPECT_REFUSED(With([](Gemm& g) { g.compute = CUBLAS_COMPUTE_16F; }),
                 kUnsupported, "compute type");
  EXPECT_REFUSED(With([](Gemm& g) { g.extra_lda = -1; }), kInvalid,
                 "leading dimension 23");
  EXPECT_REFUSED(With([](Gemm& g) { g.extra_b_rows = 1; }), kInvalid,
                 "shapes disagree");
  NarrowInputs(CUDA_R_16BF);
  EXPECT_REFUSED(
      With([](Gemm& g) { g.compute = CUBLAS_COMPUTE_32F_FAST_TF32; }),
      kUnsupported, "TF32");
}

TEST_F(CublasLtTest, Fp8IsScaledAndHasOneLayout) {
  const float* quarter = Upload(std::vector{0.25F}, stream_);
  EXPECT_REFUSED(With([&](Gemm& g) { g.a_scale = quarter; }), kInvalid,
                 "only FP8");
  legal_.m = legal_.k = 16;
  legal_.transpose_a = CUBLAS_OP_T;
  legal_.a_type = CUDA_R_8F_E4M3;
  legal_.b_type = CUDA_R_8F_E5M2;
  // 2 in E4M3, and 3 in E5M2.
  legal_.a = reinterpret_cast<float*>(
      Upload(std::vector<uint8_t>(4 * kRoom, 0x40), stream_));
  legal_.b = reinterpret_cast<float*>(
      Upload(std::vector<uint8_t>(4 * kRoom, 0x42), stream_));
  legal_.a_scale = quarter;
  EXPECT_CUDA(Multiply(legal_));
  EXPECT_EQ(Result().front(), 16 * 2 * 3 * 0.25);
  EXPECT_REFUSED(With([](Gemm& g) { g.transpose_a = CUBLAS_OP_N; }),
                 kUnsupported, "A transposed");
  EXPECT_REFUSED(With([](Gemm& g) { g.a_type = CUDA_R_8F_E5M2; }), kUnsupported,
                 "not both E5M2");
  EXPECT_REFUSED(With([](Gemm& g) { g.b_type = CUDA_R_16BF; }), kUnsupported,
                 "both be FP8");
  EXPECT_REFUSED(With([](Gemm& g) { g.extra_lda = 8; }), kUnsupported,
                 "multiple of 16 bytes");
  EXPECT_REFUSED(With([](Gemm& g) { g.k = 8; }), kUnsupported,
                 "multiple of 16 bytes");
}

TEST_F(CublasLtTest, RefusesBadEpilogues) {
  EXPECT_REFUSED(With([](Gemm& g) { g.epilogue = 3; }), kInvalid, "unknown");
  EXPECT_REFUSED(With([](Gemm& g) { g.bias = g.b; }), kInvalid, "go together");
  legal_.epilogue = CUBLASLT_EPILOGUE_BIAS;
  EXPECT_REFUSED(Multiply(legal_), kInvalid, "go together");
  legal_.bias = legal_.b;
  EXPECT_CUDA(Multiply(legal_));
  EXPECT_REFUSED(With([](Gemm& g) { g.bias_type = CUDA_R_16BF; }), kInvalid,
                 "D's type");
  EXPECT_REFUSED(With([](Gemm& g) { g.d_order = CUBLASLT_ORDER_ROW; }),
                 kUnsupported, "column order");
  EXPECT_REFUSED(With([](Gemm& g) { g.epilogue = CUBLASLT_EPILOGUE_BGRADB; }),
                 kUnsupported, "B transposed");
  legal_.epilogue = CUBLASLT_EPILOGUE_GELU_AUX_BIAS;
  legal_.aux = NewOnDevice<float>(kRoom);
  EXPECT_REFUSED(With([](Gemm& g) { g.aux_ld = kM + 4; }), kInvalid,
                 "multiple of 8");
}

TEST_F(CublasLtTest, RefusesBadMemory) {
  EXPECT_REFUSED(With([](Gemm& g) { g.extra_lda = 2; }), kInvalid,
                 "out of bounds");
  EXPECT_REFUSED(With([&](Gemm& g) { g.b = b_.data(); }), kInvalid,
                 "neither device");
  EXPECT_REFUSED(With([](Gemm& g) { g.d = g.a; }), kInvalid, "D overlaps A");
  EXPECT_REFUSED(With([](Gemm& g) { g.extra_ldc = 4; }), kInvalid,
                 "D overlaps C");
  legal_.a += 4;
  EXPECT_REFUSED(Multiply(legal_), kUnsupported, "promised alignment of 256");
  legal_.a_alignment = 16;
  EXPECT_CUDA(Multiply(legal_));
  legal_.workspace = NewOnDevice<float>(kRoom);
  legal_.workspace_promised = legal_.workspace_given = 512;
  EXPECT_CUDA(Multiply(legal_));
  EXPECT_REFUSED(With([](Gemm& g) { g.workspace_given = 256; }), kInvalid,
                 "needs 512");
  EXPECT_REFUSED(With([](Gemm& g) { g.workspace += 4; }), kInvalid,
                 "aligned to 256");
  stream_ = nullptr;
  EXPECT_REFUSED(Multiply(legal_), CUBLAS_STATUS_EXECUTION_FAILED,
                 "default stream");
}

TEST_F(CublasLtTest, AttributeSizesAreExact) {
  cublasLtMatmulPreference_t preference = nullptr;
  ASSERT_CUDA(cublasLtMatmulPreferenceCreate(&preference));
  const uint32_t bytes = 1024;
  EXPECT_REFUSED(cublasLtMatmulPreferenceSetAttribute(
                     preference, CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES,
                     &bytes, sizeof(bytes)),
                 kInvalid, "8 bytes, not 4");
  EXPECT_CUDA(cublasLtMatmulPreferenceDestroy(preference));
}

TEST_F(CublasLtTest, NoticesAWorkspaceSharedByUnorderedStreams) {
  legal_.workspace = NewOnDevice<float>(kRoom);
  legal_.workspace_promised = legal_.workspace_given = 512;
  int caught = 0;
  for (int seed = 0; seed < kSeeds; ++seed) {
    SetSeed(seed);
    for (int i = 0; i < 2; ++i) {
      stream_ = NewStream();
      ASSERT_CUDA(Multiply(legal_));
    }
    caught += cudaDeviceSynchronize() == cudaErrorLaunchFailure;
    ClearError();
  }
  EXPECT_GT(caught, 0);
}

TEST_F(CublasLtTest, CanFindNoAlgorithmForABiasInAllThreeWays) {
  StartWith("LOCKSTEP_HARNESS_NO_BIAS_EPILOGUE", "1");
  legal_.a = legal_.b = NewOnDevice<float>(kRoom);
  legal_.d = NewOnDevice<float>(kRoom);
  EXPECT_CUDA(Multiply(legal_));
  legal_.epilogue = CUBLASLT_EPILOGUE_BIAS;
  legal_.bias = legal_.b;
  std::set<std::pair<int, int>> answers;
  for (int i = 0; i < kSeeds; ++i) {
    const int status = Multiply(legal_);
    answers.emplace(status, algorithms_found_);
  }
  EXPECT_EQ(answers, (std::set<std::pair<int, int>>{{CUBLAS_STATUS_SUCCESS, 0},
                                                    {kUnsupported, 0},
                                                    {kUnsupported, 1}}));
  SupportBiasEpilogue(true);
  EXPECT_CUDA(Multiply(legal_));
}

}  // namespace
}  // namespace lockstep::harness
