// Matmuls in blocks. A task owns a block of the output and walks the
// depth in fixed steps, so each sum has one order however the blocks are cut.
// At each step a packed block of B stays in the L2 cache while strips of A, in
// L1, sweep across it.
#include "kernels/cpu/matmul.h"

#include <unistd.h>

#include <array>

#include "kernels/cpu/cpu_ops.h"
#include "kernels/cpu/packed_operands.h"
#include "kernels/unfused.h"

namespace lockstep::cpu {
namespace {

constexpr int64_t kMaxBlockRows = 1056;
// So that a transposed A is read in whole cache lines.
constexpr int64_t kTransposedRowsAtOnce = 96;

int64_t DepthOf(const MatMul& op) {
  return op.transpose_a ? op.a.rows : op.a.cols;
}

// The matmul that gives one block of the output.
MatMul Restrict(MatMul op, Range rows, Range cols) {
  op.a = op.transpose_a ? op.a.Cols(rows) : op.a.Rows(rows);
  op.b = op.transpose_b ? op.b.Rows(cols) : op.b.Cols(cols);
  op.bias = op.bias.Cols(cols);
  op.out = op.out.Rows(rows).Cols(cols);
  op.addend = op.addend.Rows(rows).Cols(cols);
  return op;
}

// Part `index` of [0, total), with its ends on multiples of `unit`.
Range AlignedPart(int64_t total, int64_t unit, int64_t parts, int64_t index) {
  const Range units = EvenPart(CeilDiv(total, unit), parts, index);
  return {std::min(total, units.begin * unit),
          std::min(total, units.end * unit)};
}

// The depth, cut into steps that the kernel can take.
class DepthSteps {
 public:
  DepthSteps(const MatMul& op, const TileKernel& kernel)
      : total_(DepthOf(op)),
        unit_(int64_t{16} * kernel.values_per_cell),
        count_(CeilDiv(kernel.DepthOf(total_), kernel.max_depth)) {}

  int64_t count() const { return count_; }
  // The first is the deepest, and those past the last are empty.
  Range operator[](int64_t step) const {
    return step < count_ ? AlignedPart(total_, unit_, count_, step) : Range();
  }

 private:
  int64_t total_;
  int64_t unit_;
  int64_t count_;
};

Tensor PartOfA(const MatMul& op, Range rows, Range depth) {
  return op.transpose_a ? op.a.Rows(depth).Cols(rows)
                        : op.a.Rows(rows).Cols(depth);
}

Tensor PartOfB(const MatMul& op, Range depth) {
  return op.transpose_b ? op.b.Cols(depth) : op.b.Rows(depth);
}

// `sums` are those of `rows`, and are in place already if the output is FP32.
void StoreSums(const MatMul& op, const Tensor& sums, Range rows) {
  const Tensor out = op.out.Rows(rows);
  if (op.scale != 1) ScaleOnThisThread(sums, op.scale);
  if (op.addend.present()) {
    if (op.bias.present()) ConvertOnThisThread(sums, op.bias, sums);
    ConvertOnThisThread(sums, op.addend.Rows(rows), out);
  } else if (out.dtype != DType::kF32 || op.bias.present()) {
    ConvertOnThisThread(sums, op.accumulate ? out : op.bias, out);
  }
}

void MultiplyRestricted(const MatMul& op, const TileKernel& kernel,
                        ThreadScratch& scratch) {
  const DepthSteps steps(op, kernel);
  const int64_t group_rows =
      RoundUp(op.transpose_a ? kTransposedRowsAtOnce : 1, kernel.strip_rows);
  const int64_t groups = CeilDiv(op.out.rows, group_rows);
  Strips a(kernel, group_rows, steps[0].size(), op.transpose_a);
  a.data = scratch.packed_a.Get<Cell>(a.cells);
  Panels b = PanelsFor(kernel, steps[0].size());
  b.data = scratch.packed_b.Get<Cell>(b.CellsFor(op.out.cols));

  // A narrow output is rounded once, so until then its sums are kept aside.
  const bool narrow = op.out.dtype != DType::kF32;
  // After a single step each strip is stored at once, and they can share.
  const bool shared = narrow && steps.count() == 1;
  Tensor sums = op.out;
  if (narrow) {
    sums.dtype = DType::kF32;
    sums.stride = RoundUp(sums.cols, 16) + 16;
    sums.data = scratch.sums.Get<std::byte>(
        (shared ? kernel.strip_rows : sums.rows) * sums.stride * 4);
  }

  for (int64_t step = 0; step < steps.count(); ++step) {
    const bool last = step + 1 == steps.count();
    PackRight(PartOfB(op, steps[step]), op.transpose_b, kernel, b);
    std::array<Lookahead, 3> ahead;
    auto& [next_out, next_a, next_b] = ahead;
    next_b = Lookahead(PartOfB(op, steps[step + 1]));
    for (int64_t group = 0; group < groups; ++group) {
      const Range rows = Block(op.out.rows, group_rows, group);
      const Tensor source = PartOfA(op, rows, steps[step]);
      const std::optional<Strips> in_place =
          op.transpose_a ? std::nullopt : LeftInPlace(source, kernel);
      if (!in_place) PackLeft(source, kernel, a);
      next_a = Lookahead(
          PartOfA(op, Block(op.out.rows, group_rows, (group + 1) % groups),
                  steps[step + (group + 1) / groups]));
      for (int64_t i = 0; i * kernel.strip_rows < rows.size(); ++i) {
        const Range strip =
            Block(rows.size(), kernel.strip_rows, i).Shifted(rows.begin);
        const Tensor part = sums.Rows(shared ? Range{0, strip.size()} : strip);
        if (last && narrow) next_out = Lookahead(op.out.Rows(strip));
        Multiply({.a = in_place.value_or(a).From(i),
                  .b = b,
                  .depth = kernel.DepthOf(steps[step].size()),
                  .sums = part,
                  .accumulate = (op.accumulate && !narrow) || step > 0,
                  .cold = !shared,
                  .ahead = ahead},
                 kernel);
        if (last) StoreSums(op, part, strip);
      }
    }
  }
}

// The rest of L2 is for A, the sums, what is fetched ahead, and perhaps the
// core's other thread.
int64_t CellsOfPackedB() {
  static const int64_t kBytes = std::clamp<int64_t>(
      sysconf(_SC_LEVEL2_CACHE_SIZE) * 3 / 8, 288 << 10, 768 << 10);
  return kBytes / int64_t{sizeof(Cell)};
}

}  // namespace

// The cut that ends soonest. A smaller block spends more of its time packing,
// but blocks that do not divide among the threads leave some idle.
BlockGrid ChooseGrid(const MatMul& op, const TileKernel& kernel, int threads) {
  constexpr int64_t kPackCost = 12;  // Of one cell, in multiply-adds.
  const Tensor& out = op.out;
  const int64_t depth = kernel.DepthOf(DepthSteps(op, kernel)[0].size());
  const int64_t max_panels =
      std::min<int64_t>(1024, CellsOfPackedB() / depth) / kernel.panel_width;
  const BlockGrid least{CeilDiv(out.rows, kMaxBlockRows),
                        CeilDiv(out.cols, max_panels * kernel.panel_width)};
  BlockGrid best = least;
  int64_t best_cost = INT64_MAX;
  for (int64_t rows = least.rows; rows < least.rows + threads; ++rows) {
    for (int64_t cols = least.cols; cols < least.cols + threads; ++cols) {
      const int64_t height =
          RoundUp(CeilDiv(out.rows, rows), kernel.strip_rows);
      const int64_t width =
          RoundUp(CeilDiv(out.cols, cols), kernel.panel_width);
      const int64_t cost = CeilDiv(rows * cols, threads) *
                           (height * width + kPackCost * (height + width));
      if (cost < best_cost) {
        best = {rows, cols};
        best_cost = cost;
      }
    }
  }
  return best;
}

Range BlockGrid::RowsOf(int64_t block, int64_t total,
                        const TileKernel& kernel) const {
  return AlignedPart(total, kernel.strip_rows, rows, block / cols);
}

Range BlockGrid::ColsOf(int64_t block, int64_t total,
                        const TileKernel& kernel) const {
  return AlignedPart(total, kernel.panel_width, cols, block % cols);
}

void MultiplyBlock(const MatMul& op, Range rows, Range cols,
                   const TileKernel& kernel, ThreadScratch& scratch) {
  if (rows.size() > 0 && cols.size() > 0)
    MultiplyRestricted(Restrict(op, rows, cols), kernel, scratch);
}

void Run(const MatMul& op, Context& context) {
  if (op.epilogue != MatMul::Epilogue::kNone)
    return RunUnfused(op, [&](const auto& plain) { Run(plain, context); });
  if (IsFp8(op.a.dtype)) return Run(WidenFp8(op, context), context);
  const TileKernel& kernel = context.KernelFor(op.a.dtype);
  const BlockGrid grid = ChooseGrid(op, kernel, context.threads());
  context.ForEachTask(grid.size(), [&](int64_t task, ThreadScratch& scratch) {
    MultiplyBlock(op, grid.RowsOf(task, op.out.rows, kernel),
                  grid.ColsOf(task, op.out.cols, kernel), kernel, scratch);
  });
}

}  // namespace lockstep::cpu
