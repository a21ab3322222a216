// Each task masks a block of x into its scratch memory, which stays in the
// cache, and multiplies it there.
#include <vector>

#include "kernels/cpu/cpu_ops.h"
#include "kernels/cpu/matmul.h"
#include "kernels/host_dropout.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/cpu/lora_dropout.cc"
#include <hwy/foreach_target.h>

#include "kernels/cpu/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace lockstep::cpu::HWY_NAMESPACE {

// DropoutMask::Keeps, for the columns from `first_col`, which is even.
HWY_INLINE Floats Masked(Floats values, DropoutMask mask, int64_t first_col) {
  const hn::RebindToUnsigned<FloatTag> words;
  const hn::RebindToSigned<FloatTag> integers;
  const auto pairs =
      hn::ShiftRight<1>(hn::Iota(words, static_cast<uint32_t>(first_col)));
  auto x = hn::Add(hn::Set(words, mask.key),
                   hn::Mul(pairs, hn::Set(words, DropoutMask::kPairStep)));
  x = hn::Mul(hn::Xor(x, hn::ShiftRight<16>(x)), hn::Set(words, kNoiseFactor1));
  x = hn::Mul(hn::Xor(x, hn::ShiftRight<15>(x)), hn::Set(words, kNoiseFactor2));
  x = hn::Xor(x, hn::ShiftRight<16>(x));
  const auto drawn =
      hn::OddEven(hn::ShiftRight<16>(x), hn::And(x, hn::Set(words, 0xFFFF)));
  const auto dropped =
      hn::Lt(hn::BitCast(integers, drawn),
             hn::Set(integers, static_cast<int32_t>(mask.threshold)));
  return hn::IfThenZeroElse(hn::RebindMask(FloatTag(), dropped), values);
}

// out = mask ∘ in, or out += that, for one row's columns from `first_col`.
void MaskRow(const Tensor& in, DropoutMask mask, int64_t first_col,
             const Tensor& out, bool accumulate) {
  const Row from(in, 0);
  const Row to(out, 0);
  ForEachVector(in.cols, [&](Lanes at) SIMD_LAMBDA {
    const Floats kept = Masked(from.Load(at), mask, first_col + at.first);
    to.Store(at, accumulate ? hn::Add(to.Load(at), kept) : kept);
  });
}

}  // namespace lockstep::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace lockstep::cpu {

HWY_EXPORT(MaskRow);

namespace {

// Some of an expert's rows and columns of x. No cut depends on the threads.
struct MaskedBlock {
  int64_t expert;
  Range rows;
  Range cols;
};

std::vector<MaskedBlock> CutIntoBlocks(const DropoutMasks& masks,
                                       int64_t experts, const Tensor& x,
                                       int64_t height, int64_t width) {
  std::vector<MaskedBlock> blocks;
  for (int64_t expert = 0; expert < experts; ++expert) {
    const Range group = GroupRowsOf(masks, expert, x.rows);
    for (int64_t i = 0; i < CeilDiv(group.size(), height); ++i) {
      for (int64_t j = 0; j < CeilDiv(x.cols, width); ++j)
        blocks.push_back({expert,
                          Block(group.size(), height, i).Shifted(group.begin),
                          Block(x.cols, width, j)});
    }
  }
  return blocks;
}

// `in` and `out` are of the block's size.
void ApplyMask(const DropoutMasks& masks, int64_t module,
               const MaskedBlock& block, const Tensor& in, const Tensor& out,
               bool accumulate) {
  for (int64_t i = 0; i < in.rows; ++i) {
    const DropoutMask mask =
        MaskOf(masks, block.expert, module, block.rows.begin + i);
    HWY_DYNAMIC_DISPATCH(MaskRow)
    (in.Rows({i, i + 1}), mask, block.cols.begin, out.Rows({i, i + 1}),
     accumulate);
  }
}

Tensor MaskedCopyOf(const Tensor& x, const DropoutMasks& masks, int64_t module,
                    const MaskedBlock& block, ThreadScratch& scratch) {
  const Tensor in = x.Rows(block.rows).Cols(block.cols);
  const Tensor copy = Tensor::Dense(scratch.op.Get<std::byte>(in.bytes()),
                                    in.dtype, in.rows, in.cols);
  ApplyMask(masks, module, block, in, copy, /*accumulate=*/false);
  return copy;
}

void MultiplyWhole(const MatMul& op, const Context& context,
                   ThreadScratch& scratch) {
  const TileKernel& kernel = context.KernelFor(op.a.dtype);
  const BlockGrid grid = ChooseGrid(op, kernel, /*threads=*/1);
  for (int64_t i = 0; i < grid.size(); ++i)
    MultiplyBlock(op, grid.RowsOf(i, op.out.rows, kernel),
                  grid.ColsOf(i, op.out.cols, kernel), kernel, scratch);
}

}  // namespace

void Run(const LoraProjection& op, Context& context) {
  const DropoutMasks& masks = op.masks;
  const std::vector<MaskedBlock> blocks =
      CutIntoBlocks(masks, op.a.count, op.x, /*height=*/64, op.x.cols);
  const auto project = [&](int64_t task, ThreadScratch& scratch) {
    const MaskedBlock& block = blocks[task];
    const Tensor u = op.u.Rows(block.rows);
    for (int64_t module = 0; module < masks.modules; ++module) {
      MultiplyWhole({.a = MaskedCopyOf(op.x, masks, module, block, scratch),
                     .b = op.a[block.expert].Rows(masks.RanksOf(module)),
                     .transpose_b = true,
                     .out = u.Cols(masks.RanksOf(module)),
                     .scale = op.scale},
                    context, scratch);
    }
    ZeroOnThisThread(u.Cols({masks.ranks(), u.cols}));
  };
  context.ForEachTask(std::ssize(blocks), project);
}

void Run(const LoraWeightGradient& op, Context& context) {
  const DropoutMasks& masks = op.masks;
  for (int64_t expert = 0; expert < op.d_a.count && !op.accumulate; ++expert) {
    if (GroupRowsOf(masks, expert, op.x.rows).size() == 0)
      ZeroOnThisThread(op.d_a[expert]);
  }
  const std::vector<MaskedBlock> blocks =
      CutIntoBlocks(masks, op.d_a.count, op.x, op.x.rows, /*width=*/64);
  const auto sum = [&](int64_t task, ThreadScratch& scratch) {
    const MaskedBlock& block = blocks[task / masks.modules];
    const int64_t module = task % masks.modules;
    const Range ranks = masks.RanksOf(module);
    MultiplyWhole({.a = op.d_u.Rows(block.rows).Cols(ranks),
                   .b = MaskedCopyOf(op.x, masks, module, block, scratch),
                   .transpose_a = true,
                   .out = op.d_a[block.expert].Rows(ranks).Cols(block.cols),
                   .accumulate = op.accumulate},
                  context, scratch);
  };
  context.ForEachTask(std::ssize(blocks) * masks.modules, sum);
}

void Run(const LoraInputGradient& op, Context& context) {
  const DropoutMasks& masks = op.masks;
  const std::vector<MaskedBlock> blocks =
      CutIntoBlocks(masks, op.a.count, op.d_x, /*height=*/64, /*width=*/512);
  const auto add = [&](int64_t task, ThreadScratch& scratch) {
    const MaskedBlock& block = blocks[task];
    const Tensor d_x = op.d_x.Rows(block.rows).Cols(block.cols);
    const TensorStack room =
        TensorStack::Of(Tensor::Dense(scratch.op.Get<float>(2 * d_x.size()),
                                      DType::kF32, 2 * d_x.rows, d_x.cols),
                        2);
    const Tensor product = room[0];
    const Tensor sums = room[1];
    for (int64_t module = 0; module < masks.modules; ++module) {
      const Range ranks = masks.RanksOf(module);
      MultiplyWhole({.a = op.d_u.Rows(block.rows).Cols(ranks),
                     .b = op.a[block.expert].Rows(ranks).Cols(block.cols),
                     .out = product},
                    context, scratch);
      ApplyMask(masks, module, block, product, sums, /*accumulate=*/module > 0);
    }
    ConvertOnThisThread(sums, d_x, d_x);
  };
  context.ForEachTask(std::ssize(blocks), add);
}

}  // namespace lockstep::cpu
#endif
