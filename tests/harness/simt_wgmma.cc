// Matmuls by a warpgroup. A warp's 16 rows depend on no other warp's registers,
// so each warp computes its own, when it waits for them. Only then are the
// operands read. tests/cuda/cutlass_layout_test.cu holds the layouts to
// CUTLASS.

#include <algorithm>
#include <bit>
#include <cstring>
#include <utility>

#include "base/fp8.h"
#include "tests/harness/process_state.h"
#include "tests/harness/simt_block.h"
#include "tests/harness/simt_hopper.h"
#include "tests/harness/tile_product.h"

namespace lockstep::harness {
namespace {

constexpr int kDepthBytes = 32;
constexpr int kMostDepth = kDepthBytes;
constexpr int kMostColumns = 128;
constexpr int kWarpsInGroup = 4;

struct PendingMatmul {
  WarpgroupMatmul matmul;
  int group;
};

// Registers that pending matmuls own. The kernel's own copy holds NaN.
struct HeldSums {
  float* registers;
  int users;
  float values[kMostColumns / 2];
};

struct MatmulThread {
  std::vector<PendingMatmul> pending;
  std::vector<HeldSums> held;
  int committed_groups = 0;
  bool fenced = false;
  uint64_t history = 0;  // A hash of all that it has started.
};

struct MatmulBlock {
  MatmulThread threads[kMaxBlockThreads];
  bool used = false;
};

MatmulBlock& Matmuls() {
  static auto* block = new MatmulBlock;
  return *block;
}

MatmulThread& OwnMatmuls() {
  return Matmuls()
      .threads[running.thread->warp * kWarpLanes + running.thread->lane];
}

HeldSums* FindHeld(MatmulThread& thread, const float* registers) {
  const auto found =
      std::ranges::find(thread.held, registers, &HeldSums::registers);
  return found == thread.held.end() ? nullptr : &*found;
}

// The `index`-th element of `bytes`.
float WidenOperand(const void* bytes, DType type, int index) {
  if (IsFp8(type)) {
    const uint8_t bits = static_cast<const uint8_t*>(bytes)[index];
    return type == DType::kE4M3 ? E4m3ToFloat(bits) : E5m2ToFloat(bits);
  }
  uint16_t bits = 0;
  std::memcpy(&bits, static_cast<const uint16_t*>(bytes) + index, sizeof(bits));
  return type == DType::kBF16 ? Bf16ToFloat(bits) : F16Values()[bits];
}

// The PTX manual's matrix descriptor, with the 128-byte swizzle.
class SharedOperand {
 public:
  SharedOperand(uint64_t descriptor, bool mn_major, DType type)
      : start_(Field(descriptor, 0)),
        leading_(Field(descriptor, 16)),
        stride_(Field(descriptor, 32)),
        mn_major_(mn_major),
        type_(type) {
    if (descriptor >> 46 != 1 << 16)
      FaultKernel(cudaErrorIllegalInstruction,
                  "only descriptors with the 128-byte swizzle are emulated");
  }

  // out[mn · mn_step + k · k_step] = the element (first + mn, k).
  void Read(int first, int count, float* out, int mn_step, int k_step) const {
    const int size = SizeOf(type_);
    const int in_chunk = 16 / size;
    for (int mn = 0; mn < count; mn += mn_major_ ? in_chunk : 1) {
      for (int k = 0; k < kDepthBytes / size; k += mn_major_ ? 1 : in_chunk) {
        const std::byte* chunk =
            running.shared + (Swizzled(AddressOf(first + mn, k), 128) -
                              ptrdiff_t{kFirstSharedAddress});
        CheckSharedChunk(chunk, "a wgmma's operand");
        for (int i = 0; i < in_chunk; ++i)
          out[mn * mn_step + k * k_step + i * (mn_major_ ? mn_step : k_step)] =
              WidenOperand(chunk, type_, i);
      }
    }
  }

 private:
  static uint32_t Field(uint64_t descriptor, int bit) {
    return (descriptor >> bit & 0x3fff) * 16;
  }

  // Only 16-bit operands can be MN-major.
  uint32_t AddressOf(int mn, int k) const {
    return mn_major_
               ? start_ + mn / 64 * leading_ + mn % 64 * 2 + k / 8 * stride_ +
                     k % 8 * 128
               : start_ + mn / 8 * stride_ + mn % 8 * 128 + k * SizeOf(type_);
  }

  uint32_t start_;
  uint32_t leading_;
  uint32_t stride_;
  bool mn_major_;
  DType type_;
};

// Of a lane's i-th sum, in [n, m].
int SumIndex(int lane, int i) {
  return (i / 4 * 8 + lane % 4 * 2 + i % 2) * kTileRows + lane / 4 +
         i / 2 % 2 * 8;
}

// The `index`-th pending matmul of each lane.
void RunMatmul(MatmulThread* lanes, size_t index) {
  const WarpgroupMatmul& op = lanes[0].pending[index].matmul;
  const int depth = kDepthBytes / SizeOf(op.type);
  float a[kMostDepth * kTileRows];     // [k, m]
  float b[kMostColumns * kMostDepth];  // [n, k]
  float d[kMostColumns * kTileRows];   // [n, m]
  SharedOperand(op.b, op.b_is_mn_major, IsFp8(op.type) ? DType::kE4M3 : op.type)
      .Read(0, op.columns, b, depth, 1);
  if (op.a_registers == nullptr)
    SharedOperand(op.a, op.a_is_mn_major, op.type)
        .Read(running.thread->warp % kWarpsInGroup * kTileRows, kTileRows, a, 1,
              kTileRows);
  HeldSums* sums[kWarpLanes];
  for (int lane = 0; lane < kWarpLanes; ++lane) {
    const WarpgroupMatmul& own = lanes[lane].pending[index].matmul;
    sums[lane] = FindHeld(lanes[lane], own.d);
    for (int i = 0; i < op.columns / 2; ++i)
      d[SumIndex(lane, i)] = op.accumulate ? sums[lane]->values[i] : 0;
    // `a` is laid out as 16 columns of sums are.
    for (int i = 0; i < 8 && op.a_registers != nullptr; ++i)
      a[SumIndex(lane, i)] = WidenOperand(own.a_registers, op.type, i);
  }
  if (State().wgmma == WgmmaBehaviour::kWrong) std::reverse(a, a + kTileRows);
  for (int n = 0; n < op.columns; n += kTileColumns)
    AddTileProduct(a, b + n * depth, depth, d + n * kTileRows);
  for (int lane = 0; lane < kWarpLanes; ++lane) {
    HeldSums& held = *sums[lane];
    for (int i = 0; i < op.columns / 2; ++i)
      held.values[i] = d[SumIndex(lane, i)];
    if (--held.users > 0) continue;
    for (int i = 0; i < op.columns / 2; ++i) {
      if (std::bit_cast<int32_t>(held.registers[i]) != -1)
        FaultKernel(cudaErrorLaunchFailure,
                    "a wgmma's sums were written before its wait");
      held.registers[i] = held.values[i];
    }
    held = lanes[lane].held.back();
    lanes[lane].held.pop_back();
  }
  if (running.traffic != nullptr) running.traffic->mmas += op.columns / 8;
}

void CompleteWait(void* const* operands, uint32_t /*mask*/) {
  MatmulThread* lanes = &Matmuls().threads[running.thread->warp * kWarpLanes];
  for (int lane = 0; lane < kWarpLanes; ++lane) {
    if (lanes[lane].history != lanes[0].history)
      FaultKernel(cudaErrorIllegalInstruction,
                  "the lanes of a warp started different wgmmas");
  }
  const int first_pending =
      lanes[0].committed_groups - *static_cast<int*>(operands[0]);
  size_t count = 0;
  while (count < lanes[0].pending.size() &&
         lanes[0].pending[count].group < first_pending)
    RunMatmul(lanes, count++);
  for (int lane = 0; lane < kWarpLanes; ++lane) {
    std::vector<PendingMatmul>& pending = lanes[lane].pending;
    pending.erase(pending.begin(), pending.begin() + count);
  }
}

}  // namespace

void ForgetWarpgroups() {
  if (!std::exchange(Matmuls().used, false)) return;
  for (MatmulThread& thread : Matmuls().threads) thread = {};
}

void CheckNoMatmulsPending() {
  if (Matmuls().used && !OwnMatmuls().pending.empty())
    FaultKernel(cudaErrorLaunchFailure,
                "it exited without waiting for a wgmma");
}

void CheckWarpgroupsAgreed() {
  constexpr int kGroupThreads = kWarpsInGroup * kWarpLanes;
  const MatmulThread* threads = Matmuls().threads;
  for (int i = 0; i < kMaxBlockThreads && Matmuls().used; i += kWarpLanes) {
    if (threads[i].history != threads[i - i % kGroupThreads].history)
      FaultKernel(cudaErrorIllegalInstruction,
                  "the warps of a warpgroup started different wgmmas");
  }
}

void FenceMatmuls() {
  RequireHopper("wgmma");
  if (State().wgmma == WgmmaBehaviour::kFaults)
    FaultKernel(cudaErrorIllegalInstruction,
                "LOCKSTEP_HARNESS_WGMMA is faults");
  if (State().wgmma == WgmmaBehaviour::kHangs) State().hung = true;
  if (State().wgmma == WgmmaBehaviour::kSlow) ++State().microseconds;
  Matmuls().used = true;
  OwnMatmuls().fenced = true;
}

void StartMatmul(const WarpgroupMatmul& matmul) {
  MatmulThread& thread = OwnMatmuls();
  if (!thread.fenced)
    FaultKernel(cudaErrorIllegalInstruction,
                "a batch of wgmmas has no fence before it");
  HeldSums* held = FindHeld(thread, matmul.d);
  if (held == nullptr) {
    held = &thread.held.emplace_back(HeldSums{matmul.d});
    std::copy_n(matmul.d, matmul.columns / 2, held->values);
    std::memset(matmul.d, kPoison, matmul.columns / 2 * sizeof(float));
  }
  ++held->users;
  thread.pending.push_back({matmul, thread.committed_groups});
  thread.history = Mix(Mix(thread.history + matmul.a + matmul.accumulate) +
                       matmul.b + matmul.columns);
}

void CommitMatmuls() {
  ++OwnMatmuls().committed_groups;
  OwnMatmuls().fenced = false;
}

void FinishMatmuls(int groups_left_pending) {
  static constexpr WarpOperation kWait{"wgmma.wait_group", CompleteWait};
  MeetLanes(kWait, ~0U, &groups_left_pending);
}

}  // namespace lockstep::harness
