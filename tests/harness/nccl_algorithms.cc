#include "tests/harness/nccl_algorithms.h"

#include <strings.h>

#include <algorithm>
#include <cstring>
#include <initializer_list>
#include <type_traits>

#include "base/half.h"
#include "tests/harness/process_state.h"
#include "tests/harness/split_text.h"

namespace lockstep::harness {
namespace {

bool IsOneOf(const std::string& word,
             std::initializer_list<const char*> known) {
  return std::ranges::any_of(known, [&](const char* candidate) {
    return strcasecmp(word.c_str(), candidate) == 0;
  });
}

ncclResult_t ApplyAlgorithmList(const std::string& function, std::string list,
                                NcclAlgorithms& chosen) {
  const bool inverted = list.starts_with('^');
  if (inverted) list.erase(0, 1);
  bool ring = inverted;
  bool tree = inverted;
  for (const std::string& word : SplitText(list, ',')) {
    if (IsOneOf(word, {"Ring"})) {
      ring = !inverted;
    } else if (IsOneOf(word, {"Tree"})) {
      tree = !inverted;
    } else if (!IsOneOf(word, {"", "CollnetChain", "CollnetDirect", "NVLS",
                               "NVLSTree", "PAT"})) {
      return Refuse(ncclInvalidUsage, "NCCL_ALGO has no algorithm " + word);
    }
  }
  for (int i = 0; i < kNcclFunctionCount; ++i) {
    if (!IsOneOf(function, {"", kNcclFunctionNames[i]})) continue;
    chosen[i] = ring                      ? NcclAlgorithm::kRing
                : tree && i == kAllReduce ? NcclAlgorithm::kTree
                                          : NcclAlgorithm::kNone;
  }
  return ncclSuccess;
}

template <typename T>
T Combine(T a, T b, ncclRedOp_t op) {
  if (op == ncclMax) return std::max(a, b);
  if (op == ncclMin) return std::min(a, b);
  if constexpr (std::is_integral_v<T>) {  // Which wrap.
    T result;
    op == ncclProd ? __builtin_mul_overflow(a, b, &result)
                   : __builtin_add_overflow(a, b, &result);
    return result;
  } else {
    return op == ncclProd ? a * b : a + b;
  }
}

template <typename T, typename Function>
void CombineEach(std::byte* total, const std::byte* term, size_t count,
                 Function combine) {
  for (size_t at = 0; at < count * sizeof(T); at += sizeof(T)) {
    T a;
    T b;
    std::memcpy(&a, total + at, sizeof(T));
    std::memcpy(&b, term + at, sizeof(T));
    a = combine(a, b);
    std::memcpy(total + at, &a, sizeof(T));
  }
}

void Accumulate(std::byte* total, const std::byte* term, size_t count,
                ncclDataType_t type, ncclRedOp_t op) {
  const auto plainly = [&]<typename T>(T) {
    CombineEach<T>(total, term, count,
                   [op](T a, T b) { return Combine(a, b, op); });
  };
  switch (type) {
    case ncclInt8:
      return plainly(int8_t{});
    case ncclUint8:
      return plainly(uint8_t{});
    case ncclInt32:
      return plainly(int32_t{});
    case ncclUint32:
      return plainly(uint32_t{});
    case ncclInt64:
      return plainly(int64_t{});
    case ncclUint64:
      return plainly(uint64_t{});
    case ncclFloat32:
      return plainly(float{});
    case ncclFloat64:
      return plainly(double{});
    case ncclFloat16:
      return CombineEach<uint16_t>(
          total, term, count, [op](uint16_t a, uint16_t b) {
            return FloatToF16(Combine(F16ToFloat(a), F16ToFloat(b), op));
          });
    default:
      return CombineEach<uint16_t>(
          total, term, count, [op](uint16_t a, uint16_t b) {
            return FloatToBf16(Combine(Bf16ToFloat(a), Bf16ToFloat(b), op));
          });
  }
}

}  // namespace

ncclResult_t ParseAlgorithms(const std::string& setting,
                             NcclAlgorithms& chosen) {
  chosen.fill(NcclAlgorithm::kRing);
  bool first = true;
  for (const std::string& entry : SplitText(setting, ';')) {
    if (entry.empty()) continue;
    const size_t colon = entry.find(':');
    const bool named = colon != std::string::npos;
    const std::string function = named ? entry.substr(0, colon) : "";
    if (named ? !IsOneOf(function, {"Broadcast", "Reduce", "AllGather",
                                    "ReduceScatter", "AllReduce"})
              : !first) {
      return Refuse(ncclInvalidUsage,
                    "NCCL_ALGO needs a function's name before " + entry);
    }
    HARNESS_TRY(ApplyAlgorithmList(
        function, named ? entry.substr(colon + 1) : entry, chosen));
    first = false;
  }
  return ncclSuccess;
}

size_t NcclTypeBytes(ncclDataType_t type) {
  switch (type) {
    case ncclInt8:
    case ncclUint8:
      return 1;
    case ncclFloat16:
    case ncclBfloat16:
      return 2;
    case ncclInt32:
    case ncclUint32:
    case ncclFloat32:
      return 4;
    case ncclInt64:
    case ncclUint64:
    case ncclFloat64:
      return 8;
    default:
      return 0;
  }
}

void ReduceInputs(const std::vector<std::byte*>& inputs, size_t count,
                  ncclDataType_t type, ncclRedOp_t op, NcclAlgorithm algorithm,
                  int last_rank, std::byte* output) {
  const int ranks = std::ssize(inputs);
  std::byte* total = inputs[0];
  if (algorithm == NcclAlgorithm::kTree) {
    for (int step = 1; step < ranks; step *= 2) {
      for (int i = 0; i + step < ranks; i += 2 * step) {
        Accumulate(inputs[i], inputs[i + step], count, type, op);
      }
    }
  } else {
    total = inputs[(last_rank + 1) % ranks];
    for (int i = 2; i <= ranks; ++i) {
      Accumulate(total, inputs[(last_rank + i) % ranks], count, type, op);
    }
  }
  std::memcpy(output, total, count * NcclTypeBytes(type));
}

}  // namespace lockstep::harness
