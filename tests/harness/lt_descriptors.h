// What cuBLASLt's opaque descriptors hold. As in the real library, their
// setters check only sizes; the values are judged when a matmul uses them.
#pragma once

#include <cublasLt.h>

#include <cstdint>
#include <cstring>

namespace lockstep::harness {

struct LtLayout {
  static constexpr uint32_t kMagic = 0x4C61796F;
  uint32_t magic = kMagic;
  uint32_t type = 0;
  uint64_t rows = 0;
  uint64_t columns = 0;
  int64_t ld = 0;
  int64_t batch_stride = 0;
  int32_t batches = 1;
  int32_t order = CUBLASLT_ORDER_COL;

  bool operator==(const LtLayout&) const = default;
};

struct LtOperation {
  static constexpr uint32_t kMagic = 0x4F706572;
  uint32_t magic = kMagic;
  int32_t compute_type = 0;
  int32_t scale_type = 0;
  int32_t pointer_mode = CUBLASLT_POINTER_MODE_HOST;
  int32_t transpose_a = CUBLAS_OP_N;
  int32_t transpose_b = CUBLAS_OP_N;
  int32_t transpose_c = CUBLAS_OP_N;
  uint32_t epilogue = CUBLASLT_EPILOGUE_DEFAULT;
  int32_t bias_type = -1;  // -1 means D's.
  int32_t aux_type = -1;
  int32_t sm_count_target = 0;
  int8_t fast_accumulation = 0;
  const void* bias = nullptr;
  const void* aux = nullptr;
  int64_t aux_ld = 0;
  const void* a_scale = nullptr;
  const void* b_scale = nullptr;
};

struct LtPreference {
  static constexpr uint32_t kMagic = 0x50726566;
  uint32_t magic = kMagic;
  uint32_t reduction_schemes = CUBLASLT_REDUCTION_SCHEME_MASK;
  uint64_t workspace_bytes = 0;
  uint32_t alignments[4] = {256, 256, 256, 256};  // Of A, B, C and D.
};

// Returns false if `opaque` is null or was never initialised.
template <typename Contents, typename Opaque>
bool ReadOpaque(const Opaque* opaque, Contents& contents) {
  static_assert(sizeof(Contents) <= sizeof(Opaque));
  if (opaque == nullptr) return false;
  std::memcpy(static_cast<void*>(&contents), opaque, sizeof(contents));
  return contents.magic == Contents::kMagic;
}

template <typename Contents, typename Opaque>
void WriteOpaque(Opaque* opaque, const Contents& contents) {
  std::memcpy(opaque, &contents, sizeof(contents));
}

}  // namespace lockstep::harness
