// Backward computes the scores again, transposed: a row for each key and a lane
// for each query. All five matmuls then take them as they lie.
//
// A task owns a block of queries and adds to the gradients of all the keys that
// they see. A group's tasks follow one another through its tiles of keys, so
// every sum has one order, and yet a single long sequence fills many threads.
#include <atomic>
#include <thread>

#include "kernels/cpu/attention_group.h"
#include "kernels/cpu/cpu_ops.h"
#include "kernels/cpu/scratch_cutter.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/cpu/attention_backward.cc"
#include <hwy/foreach_target.h>

#include "kernels/cpu/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace lockstep::cpu::HWY_NAMESPACE {

namespace {

constexpr int64_t kBlockQueries = 256;
constexpr int64_t kTileKeys = 192;

struct KeyTile {
  KeyTile(ScratchCutter& memory, int64_t d)
      : keys(memory.Left(kTileKeys, d)),
        values(memory.Left(kTileKeys, d)),
        d_values(memory.Sums(kTileKeys, d)),
        d_keys(memory.Sums(kTileKeys, d)),
        keys_across(memory.Left(d, kTileKeys, /*transposed=*/true)) {}

  Strips keys;
  Strips values;
  Tensor d_values;
  Tensor d_keys;
  Strips keys_across;
};

// What is "across" has a column for each query.
struct QueryBlock {
  QueryBlock(ScratchCutter& memory, int64_t d)
      : queries(memory.Right(kBlockQueries, d)),
        queries_across(memory.Right(d, kBlockQueries)),
        d_out(memory.Right(kBlockQueries, d)),
        d_out_across(memory.Right(d, kBlockQueries)),
        scores(memory.Sums(memory.strip_rows(), kBlockQueries)),
        d_weights(memory.Sums(memory.strip_rows(), kBlockQueries)),
        weights(memory.Left(memory.strip_rows(), kBlockQueries)),
        d_scores(memory.Left(memory.strip_rows(), kBlockQueries)),
        all_d_scores(memory.Right(kTileKeys, kBlockQueries)),
        d_queries_across(memory.Sums(d, kBlockQueries)),
        d_queries(memory.Sums(kBlockQueries, d)) {}

  Panels queries;
  Panels queries_across;
  Panels d_out;
  Panels d_out_across;
  // These four are for one strip of keys, and the next for a tile.
  Tensor scores;
  Tensor d_weights;
  Strips weights;
  Strips d_scores;
  Panels all_d_scores;
  Tensor d_queries_across;
  Tensor d_queries;
};

float Dot(const Row& a, const Row& b, int64_t size) {
  Floats sums = Splat(0);
  ForEachVector(size, [&](Lanes at) SIMD_LAMBDA {
    sums = hn::MulAdd(a.Load(at), b.Load(at), sums);
  });
  return SumOf(sums);
}

class BackwardPass {
 public:
  BackwardPass(const AttentionBackward& op, const TileKernel& kernel,
               const AttentionGroup& group, const AttentionTask& task,
               ThreadScratch& scratch)
      : kernel_(kernel),
        queries_(task.queries),
        d_q_(group.OfQueries(op.d_q, task.head, queries_)),
        scale_(op.forward.scale),
        block_(ScratchCutter::Cut<QueryBlock>(
            kernel, d_q_.cols,
            scratch.op.Get<Cell>(
                ScratchCutter::SizeOf<QueryBlock>(kernel, d_q_.cols)))) {
    const Tensor q = group.OfQueries(op.forward.q, task.head, queries_);
    const Tensor out = group.OfQueries(op.forward.out, task.head, queries_);
    const Tensor d_out = group.OfQueries(op.d_out, task.head, queries_);
    PackRight(q, false, kernel, block_.queries);
    PackRight(q, true, kernel, block_.queries_across);
    PackRight(d_out, false, kernel, block_.d_out);
    PackRight(d_out, true, kernel, block_.d_out_across);
    ZeroOnThisThread(block_.d_queries_across);
    first_keys_.fill(INT32_MAX);
    for (int64_t r = 0; r < queries_.size(); ++r) {
      const int64_t query = queries_.begin + r;
      first_keys_[r] = static_cast<int32_t>(group.FirstKey(query));
      shifts_[r] = group.LogSumExp(task.head, query) * kLog2E;
      delta_[r] = Dot(Row(d_out, r), Row(out, r), out.cols) * scale_;
    }
  }

  void Meet(const KeyTile& tile, int64_t first_key,
            std::span<Lookahead> ahead) const {
    const int64_t count = std::min(kTileKeys, queries_.end - first_key);
    const int64_t panel = kernel_.panel_width;
    const int64_t end = RoundUp(queries_.size(), panel);
    const int64_t head_depth = kernel_.DepthOf(d_q_.cols);
    for (int64_t strip = 0; strip * kernel_.strip_rows < count; ++strip) {
      const Range rows = Block(count, kernel_.strip_rows, strip);
      // Earlier panels of queries see none of these keys.
      const Range cols{
          std::max<int64_t>(0, first_key + rows.begin - queries_.begin) /
              panel * panel,
          end};
      const auto score = [&](const Strips& a, const Panels& b,
                             const Tensor& to) {
        Multiply({.a = a.From(strip),
                  .b = b.From(0, cols.begin),
                  .depth = head_depth,
                  .sums = to.Rows({0, rows.size()}).Cols(cols),
                  .ahead = ahead},
                 kernel_);
      };
      score(tile.keys, block_.queries_across, block_.scores);
      score(tile.values, block_.d_out_across, block_.d_weights);
      if (kernel_.values_per_cell == 2) {
        Differentiate<2>(first_key, rows, cols);
      } else {
        Differentiate<1>(first_key, rows, cols);
      }
      const int64_t skipped = cols.begin / kernel_.values_per_cell;
      const auto add = [&](const Strips& a, const Panels& b, const Tensor& to) {
        Multiply({.a = a.From(0, skipped),
                  .b = b.From(skipped, 0),
                  .depth = kernel_.DepthOf(queries_.size()) - skipped,
                  .sums = to.Rows(rows),
                  .accumulate = true,
                  .cold = true,
                  .ahead = ahead},
                 kernel_);
      };
      add(block_.weights, block_.d_out, tile.d_values);
      add(block_.d_scores, block_.queries, tile.d_keys);
    }
    for (int64_t col = 0; col < end; col += panel) {
      const int64_t seen =
          std::min(count, queries_.begin + col + panel - first_key);
      if (seen <= 0) continue;
      Multiply({.a = tile.keys_across,
                .b = block_.all_d_scores.From(0, col),
                .depth = kernel_.DepthOf(seen),
                .sums = block_.d_queries_across.Cols({col, col + panel}),
                .accumulate = true,
                .ahead = ahead},
               kernel_);
    }
  }

  void Finish() const {
    const Tensor& d_queries = block_.d_queries;
    PackTransposed(
        block_.d_queries_across, 1,
        Panels(d_queries.stride, kBlockQueries).In(d_queries.As<Cell>()));
    ConvertOnThisThread(d_queries.Rows({0, d_q_.rows}), {}, d_q_);
  }

 private:
  // Turns a strip's scores into weights, and the weights' gradients into the
  // scores'. Both are zero where a key is hidden, and in the padding.
  template <int kValues>
  HWY_NOINLINE void Differentiate(int64_t first_key, Range rows,
                                  Range cols) const {
    constexpr DType kCell = kValues == 2 ? DType::kBF16 : DType::kF32;
    const FloatTag tag;
    const hn::RebindToSigned<FloatTag> ints;
    const hn::RebindToUnsigned<FloatTag> words;
    const auto lanes = hn::Iota(ints, 0);
    const Floats scale = Splat(scale_);
    const Floats exponent_scale = Splat(scale_ * kLog2E);
    const int64_t padded = kernel_.DepthOf(rows.size()) * kValues;
    const int64_t key = first_key + rows.begin;
    // Copied, since the stores could alias them for all the compiler knows.
    const auto* scores = block_.scores.As<float>();
    const auto* d_weights = block_.d_weights.As<float>();
    auto* weights = reinterpret_cast<std::byte*>(block_.weights.data);
    auto* d_scores = reinterpret_cast<std::byte*>(block_.d_scores.data);
    const int64_t row_bytes = block_.weights.row_stride * 4;
    const Panels panels = block_.all_d_scores;

    for (int64_t first = cols.begin; first < cols.end; first += panels.width) {
      Cell* panel = panels.At(rows.begin / kValues, first) - first;
      for (int64_t j = first; j < first + panels.width; j += kLanes) {
        const Floats shift = hn::LoadU(tag, &shifts_[j]);
        const Floats delta = hn::LoadU(tag, &delta_[j]);
        const auto first_keys = hn::LoadU(ints, &first_keys_[j]);
        const int64_t query = queries_.begin + j;
        const auto queries =
            hn::Add(lanes, hn::Set(ints, static_cast<int32_t>(query)));
        const bool all_seen =
            first_keys_[j + kLanes - 1] <= key && key + padded - 1 <= query;
        const auto row = [&](int64_t r) SIMD_LAMBDA {
          const int64_t at = r * kBlockQueries + j;
          Floats weight = Exp2(
              hn::MulSub(hn::Load(tag, scores + at), exponent_scale, shift));
          Floats d_score = hn::Mul(
              weight, hn::MulSub(hn::Load(tag, d_weights + at), scale, delta));
          if (!all_seen) {
            const auto keys = hn::Set(ints, static_cast<int32_t>(key + r));
            const auto hidden = hn::RebindMask(
                tag, hn::Or(hn::Lt(keys, first_keys), hn::Gt(keys, queries)));
            weight = hn::IfThenZeroElse(hidden, weight);
            d_score = hn::IfThenZeroElse(hidden, d_score);
          }
          const int64_t offset = r * row_bytes + j * (4 / kValues);
          StoreWhole(weight, weights + offset, kCell);
          if constexpr (kValues == 2) {
            const auto halves = RoundToBf16(d_score);
            hn::StoreU(halves, HalfTag(),
                       reinterpret_cast<uint16_t*>(d_scores + offset));
            return hn::PromoteTo(words, halves);
          } else {
            StoreWhole(d_score, d_scores + offset, kCell);
            return hn::BitCast(words, d_score);
          }
        };
        for (int64_t r = 0; r < padded; r += kValues) {
          auto cells = row(r);
          if constexpr (kValues == 2)
            cells = hn::Or(cells, hn::ShiftLeft<16>(row(r + 1)));
          hn::Store(cells, words, panel + r / kValues * panels.width + j);
        }
      }
    }
  }

  const TileKernel& kernel_;
  Range queries_;
  Tensor d_q_;
  float scale_;
  QueryBlock block_;
  // For each query: the first key that it sees, the log2 of its softmax's
  // denominator, and d_out · out, scaled.
  std::array<int32_t, kBlockQueries> first_keys_;
  std::array<float, kBlockQueries> shifts_{};
  std::array<float, kBlockQueries> delta_{};
};

// A task, and all before it in its group, have left the tiles before this one.
struct alignas(64) Progress {
  std::atomic<int64_t> tile = 0;
};

void DifferentiateWave(const AttentionBackward& op, const AttentionWave& wave,
                       Context& context) {
  const AttentionForward& in = op.forward;
  const TileKernel& kernel = context.KernelFor(in.q.dtype);
  const int64_t tiles = CeilDiv(in.sequence_length, kTileKeys);
  const int64_t tile_cells =
      ScratchCutter::SizeOf<KeyTile>(kernel, in.head_size);
  const int64_t cells = wave.groups() * tiles * tile_cells;
  Cell* packed = wave.Memory(
      cells + wave.tasks() * int64_t{sizeof(Progress) / sizeof(Cell)});
  auto* progress = reinterpret_cast<Progress*>(packed + cells);
  std::uninitialized_value_construct_n(progress, wave.tasks());
  const auto tile_at = [&](int64_t index) {
    return ScratchCutter::Cut<KeyTile>(kernel, in.head_size,
                                       packed + index * tile_cells);
  };
  std::array<Lookahead, 8> ahead;
  if (const auto next = wave.WorthFetching()) {
    const AttentionGroup own = wave.Group(0);
    ahead = {Lookahead(own.OfQueries(op.d_q)),
             Lookahead(own.OfKeys(op.d_k)),
             Lookahead(own.OfKeys(op.d_v)),
             Lookahead(next->OfKeys(in.k)),
             Lookahead(next->OfKeys(in.v)),
             Lookahead(next->OfQueries(in.q)),
             Lookahead(next->OfQueries(in.out)),
             Lookahead(next->OfQueries(op.d_out))};
  }
  const auto for_each_tile = [&](const auto& function) {
    wave.ForEachTask(wave.groups() * tiles, [&](int64_t i, ThreadScratch&) {
      function(wave.Group(i / tiles),
               Block(in.sequence_length, kTileKeys, i % tiles), tile_at(i));
    });
  };

  for_each_tile(
      [&](const AttentionGroup& group, Range keys, const KeyTile& tile) {
        PackLeft(group.OfKeys(in.k, keys), kernel, tile.keys);
        PackLeft(group.OfKeys(in.k, keys), kernel, tile.keys_across);
        PackLeft(group.OfKeys(in.v, keys), kernel, tile.values);
        ZeroOnThisThread(tile.d_keys);
        ZeroOnThisThread(tile.d_values);
      });
  wave.ForEachTask(wave.tasks(), [&](int64_t i, ThreadScratch& scratch) {
    const AttentionTask task = wave.Task(i);
    const AttentionGroup group = wave.Group(task.group);
    const BackwardPass pass(op, kernel, group, task, scratch);
    for (int64_t tile = group.FirstKey(task.queries.begin) / kTileKeys;
         tile * kTileKeys < task.queries.end; ++tile) {
      // Tasks start in order, so the one that this waits for is running.
      while (i >= wave.groups() && progress[i - wave.groups()].tile <= tile)
        std::this_thread::yield();
      pass.Meet(tile_at(task.group * tiles + tile), tile * kTileKeys, ahead);
      progress[i].tile = tile + 1;
    }
    pass.Finish();
  });
  for_each_tile([&](const AttentionGroup& group, Range keys,
                    const KeyTile& tile) {
    const Range rows{0, keys.size()};
    ConvertOnThisThread(tile.d_keys.Rows(rows), {}, group.OfKeys(op.d_k, keys));
    ConvertOnThisThread(tile.d_values.Rows(rows), {},
                        group.OfKeys(op.d_v, keys));
  });
}

}  // namespace

void AttendBackward(const AttentionBackward& op, Context& context) {
  const AttentionForward& in = op.forward;
  const int64_t cells_per_group =
      CeilDiv(in.sequence_length, kTileKeys) *
      ScratchCutter::SizeOf<KeyTile>(context.KernelFor(in.q.dtype),
                                     in.head_size);
  AttentionWave::ForEach(
      in, kBlockQueries, cells_per_group, context,
      [&](const AttentionWave& wave) { DifferentiateWave(op, wave, context); });
}

}  // namespace lockstep::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace lockstep::cpu {

HWY_EXPORT(AttendBackward);

void Run(const AttentionBackward& op, Context& context) {
  HWY_DYNAMIC_DISPATCH(AttendBackward)(op, context);
}

}  // namespace lockstep::cpu
#endif
