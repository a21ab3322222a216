// The blocks of all the groups' matmuls are the tasks of one parallel region,
// so threads meet once an op, and an expert with no rows costs nothing.
#include <algorithm>
#include <span>

#include "kernels/cpu/cpu_ops.h"
#include "kernels/cpu/matmul.h"

namespace lockstep::cpu {
namespace {

struct GroupTasks {
  BlockGrid grid;
  int64_t end;  // Of its tasks, which follow the group's before it.
};

struct GroupBlock {
  int64_t expert;
  Range group;
  BlockGrid grid;
  int64_t index;
};

// `grid_of(expert, rows, threads)` cuts a group for its share of the threads,
// and `run(block, scratch)` is called for each of the blocks.
template <typename GridOf, typename RunBlock>
void ForEachBlockOfGroups(const Tensor& ends, int64_t total_rows,
                          Context& context, const GridOf& grid_of,
                          const RunBlock& run) {
  const std::span groups(context.shared().Get<GroupTasks>(ends.cols),
                         static_cast<size_t>(ends.cols));
  int64_t tasks = 0;
  for (int64_t expert = 0; expert < ends.cols; ++expert) {
    const Range rows = RowsOfGroup(ends, expert);
    const auto threads =
        static_cast<int>(CeilDiv(context.threads() * rows.size(), total_rows));
    const BlockGrid grid = grid_of(expert, rows, threads);
    tasks += grid.size();
    groups[expert] = {grid, tasks};
  }
  context.ForEachTask(tasks, [&](int64_t task, ThreadScratch& scratch) {
    const auto own =
        std::ranges::upper_bound(groups, task, {}, &GroupTasks::end);
    const int64_t expert = own - groups.begin();
    run(GroupBlock{expert, RowsOfGroup(ends, expert), own->grid,
                   task - (own->end - own->grid.size())},
        scratch);
  });
}

// The columns that are shared out. A gate's goes with its up's.
int64_t WidthToCut(const MatMul& op) {
  return op.epilogue == MatMul::Epilogue::kGated ? op.aux.cols : op.out.cols;
}

// Applies the activation while the block is still in the cache.
void MultiplyAndActivate(const MatMul& op, Range rows, Range cols,
                         const TileKernel& kernel, ThreadScratch& scratch) {
  if (rows.size() == 0 || cols.size() == 0) return;
  MultiplyBlock(op, rows, cols, kernel, scratch);
  if (!op.has_epilogue()) return;
  const Range ups = cols.Shifted(WidthToCut(op));
  const Range gates_to_ups{cols.begin, ups.end};
  const Tensor out = op.out.Rows(rows);
  const Tensor aux = op.aux.Rows(rows);
  if (op.epilogue == MatMul::Epilogue::kGated) {
    MultiplyBlock(op, rows, ups, kernel, scratch);
    return RunOnThisThread(ActivationForward{
        op.activation, out.Cols(gates_to_ups), aux.Cols(cols)});
  }
  const bool recomputes =
      op.epilogue == MatMul::Epilogue::kGatedGradientAndValue;
  RunOnThisThread(ActivationBackward{op.activation, aux.Cols(gates_to_ups),
                                     out.Cols(cols), aux.Cols(gates_to_ups),
                                     recomputes ? out.Cols(cols) : Tensor()});
}

}  // namespace

void Run(const GroupedMatMul& op, Context& context) {
  const TileKernel& kernel = context.KernelFor(op.a.dtype);
  ForEachBlockOfGroups(
      op.ends, op.a.rows, context,
      [&](int64_t expert, Range rows, int threads) {
        if (rows.size() == 0) return BlockGrid{0, 0};
        MatMul own = op.ForGroup(expert, rows);
        own.out.cols = WidthToCut(own);
        return ChooseGrid(own, kernel, threads);
      },
      [&](const GroupBlock& block, ThreadScratch& scratch) {
        const MatMul own = op.ForGroup(block.expert, block.group);
        MultiplyAndActivate(
            own, block.grid.RowsOf(block.index, own.out.rows, kernel),
            block.grid.ColsOf(block.index, WidthToCut(own), kernel), kernel,
            scratch);
      });
}

void Run(const GroupedWeightGradient& op, Context& context) {
  const TileKernel& kernel = context.KernelFor(op.a.dtype);
  ForEachBlockOfGroups(
      op.ends, op.a.rows, context,
      [&](int64_t expert, Range rows, int threads) {
        if (rows.size() == 0) return BlockGrid{op.accumulate ? 0 : 1, 1};
        return ChooseGrid(op.ForGroup(expert, rows), kernel, threads);
      },
      [&](const GroupBlock& block, ThreadScratch& scratch) {
        const MatMul own = op.ForGroup(block.expert, block.group);
        if (block.group.size() == 0) return ZeroOnThisThread(own.out);
        MultiplyBlock(own, block.grid.RowsOf(block.index, own.out.rows, kernel),
                      block.grid.ColsOf(block.index, own.out.cols, kernel),
                      kernel, scratch);
      });
}

}  // namespace lockstep::cpu
