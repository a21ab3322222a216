// Attention one tile of scores at a time, with a running softmax, so memory
// does not grow with the square of the sequence. Backward computes the scores
// again.
#include <cmath>
#include <limits>

#include "kernels/cpu/cpu_ops.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/cpu/attention.cc"
#include <hwy/foreach_target.h>

#include "kernels/cpu/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace lockstep::cpu::HWY_NAMESPACE {

namespace {

constexpr float kLowest = std::numeric_limits<float>::lowest();
constexpr int64_t kQueryTile = 96;
constexpr int64_t kKeyTile = 192;

Tensor FloatMatrix(float* data, int64_t rows, int64_t cols) {
  return Tensor::Dense(data, DType::kF32, rows, cols);
}

// One query head. Rows are tokens of the whole batch.
struct Head {
  Head(const AttentionForward& attention, int64_t head)
      : op(attention),
        index(head),
        columns(Block(op.q.cols, op.head_size, head)),
        key_columns(
            Block(op.k.cols, op.head_size, head / (op.q.cols / op.k.cols))),
        scale(1 / std::sqrt(static_cast<float>(op.head_size))) {}

  // It never decreases from one query to the next.
  int64_t FirstKey(int64_t query) const {
    const int64_t earlier = op.positions.As<int32_t>()[query];
    return query - (op.window > 0 ? std::min(earlier, op.window - 1) : earlier);
  }

  // The columns of a tile of scores that `query` sees; perhaps none.
  Range Visible(int64_t query, Range keys) const {
    return {std::clamp(FirstKey(query), keys.begin, keys.end) - keys.begin,
            std::clamp(query + 1, keys.begin, keys.end) - keys.begin};
  }

  Tensor Q(Range queries) const { return op.q.Cols(columns).Rows(queries); }
  Tensor K(Range keys) const { return op.k.Cols(key_columns).Rows(keys); }
  Tensor V(Range keys) const { return op.v.Cols(key_columns).Rows(keys); }
  float& LogSumExp(int64_t query) const {
    return op.log_sum_exp.As<float>(query)[index];
  }

  const AttentionForward& op;
  int64_t index;
  Range columns;
  Range key_columns;
  float scale;
};

// Calls function(keys) for each tile of keys that any of `queries` sees.
template <typename Function>
void ForEachKeyTile(const Head& head, Range queries, const Function& function) {
  for (int64_t key = head.FirstKey(queries.begin); key < queries.end;
       key += kKeyTile) {
    function(Range{key, std::min(key + kKeyTile, queries.end)});
  }
}

// Replaces a row of a tile with function(column) where it is visible, and with
// 0 elsewhere. Rows are kKeyTile long, so whole vectors always fit.
template <typename Function>
HWY_INLINE void MapVisible(float* row, int64_t cols, Range visible,
                           const Function& function) {
  for (int64_t j = 0; j < cols; j += kLanes) {
    const FloatTag tag;
    if (j >= visible.begin && j + kLanes <= visible.end) {
      hn::Store(function(j), tag, row + j);
    } else if (j + kLanes <= visible.begin || j >= visible.end) {
      hn::Store(Splat(0), tag, row + j);
    } else {
      const Floats col = hn::Iota(tag, static_cast<float>(j));
      const auto inside =
          hn::And(hn::Ge(col, Splat(static_cast<float>(visible.begin))),
                  hn::Lt(col, Splat(static_cast<float>(visible.end))));
      hn::Store(hn::IfThenElseZero(inside, function(j)), tag, row + j);
    }
  }
}

HWY_INLINE float MaxOfVisible(const float* row, Range visible) {
  Floats maxima = Splat(kLowest);
  for (int64_t j = visible.begin; j < visible.end; j += kLanes) {
    const Lanes at{j, std::min(kLanes, visible.end - j)};
    maxima = hn::Max(maxima, at.Keep(hn::LoadU(FloatTag(), row + j), kLowest));
  }
  return MaxOf(maxima);
}

HWY_INLINE void Scale(const Row& from, const Row& to, int64_t size,
                      float factor) {
  ForEachVector(size, [&](Lanes at) SIMD_LAMBDA {
    to.Store(at, hn::Mul(from.Load(at), Splat(factor)));
  });
}

// A query's softmax over the keys so far.
struct RunningSoftmax {
  float largest = kLowest;
  float sum = 0;
};

// Turns a row of scores into weights relative to the largest score yet, and
// returns what earlier weights must be multiplied by to match.
float AdvanceSoftmax(float* row, int64_t cols, Range visible, float scale,
                     RunningSoftmax& softmax) {
  const float previous = softmax.largest;
  if (visible.size() > 0)
    softmax.largest = std::max(previous, MaxOfVisible(row, visible) * scale);
  const Floats shift = Splat(softmax.largest);
  MapVisible(row, cols, visible, [&](int64_t j) SIMD_LAMBDA {
    return Exp(hn::MulSub(hn::Load(FloatTag(), row + j), Splat(scale), shift));
  });
  Floats sums = Splat(0);
  for (int64_t j = 0; j < cols; j += kLanes)
    sums = hn::Add(sums, hn::Load(FloatTag(), row + j));
  const float correction =
      softmax.sum == 0 ? 1
                       : hn::GetLane(Exp(Splat(previous - softmax.largest)));
  softmax.sum = softmax.sum * correction + SumOf(sums);
  return correction;
}

// Turns rows of scores into weights, and of the weights' gradients into the
// scores'. `expected` is the query's d_out · out.
void DifferentiateSoftmax(float* scores, float* d_weights, int64_t cols,
                          Range visible, float scale, float log_sum_exp,
                          float expected) {
  const FloatTag tag;
  MapVisible(scores, cols, visible, [&](int64_t j) SIMD_LAMBDA {
    return Exp(hn::MulSub(hn::Load(tag, scores + j), Splat(scale),
                          Splat(log_sum_exp)));
  });
  MapVisible(d_weights, cols, visible, [&](int64_t j) SIMD_LAMBDA {
    return hn::Mul(hn::Mul(hn::Load(tag, scores + j), Splat(scale)),
                   hn::Sub(hn::Load(tag, d_weights + j), Splat(expected)));
  });
}

float Dot(const Row& a, const Row& b, int64_t size) {
  Floats sums = Splat(0);
  ForEachVector(size, [&](Lanes at) SIMD_LAMBDA {
    sums = hn::MulAdd(a.Load(at), b.Load(at), sums);
  });
  return SumOf(sums);
}

void BackwardTile(const AttentionBackward& op, const Head& head, Range queries,
                  const TileKernel& kernel, ThreadScratch& scratch) {
  const int64_t d = head.op.head_size;
  auto* memory = scratch.op.Get<float>(kQueryTile * (2 * kKeyTile + d));
  const Tensor all_scores = FloatMatrix(memory, queries.size(), kKeyTile);
  const Tensor all_d_scores =
      FloatMatrix(memory + kQueryTile * kKeyTile, queries.size(), kKeyTile);
  const Tensor d_q =
      FloatMatrix(memory + 2 * kQueryTile * kKeyTile, queries.size(), d);
  const Tensor d_k =
      op.workspace.Cols(Block(op.workspace.cols, d, 2 * head.index));
  const Tensor d_v =
      op.workspace.Cols(Block(op.workspace.cols, d, 2 * head.index + 1));
  const Tensor d_out = op.d_out.Cols(head.columns).Rows(queries);
  const Tensor out = head.op.out.Cols(head.columns).Rows(queries);
  const auto multiply = [&](const MatMul& product) {
    MultiplyOnThisThread(product, kernel, scratch);
  };

  std::array<float, kQueryTile> expected{};
  for (int64_t r = 0; r < queries.size(); ++r)
    expected[r] = Dot(Row(d_out, r), Row(out, r), d);
  ZeroOnThisThread(d_q);
  // No earlier tile of queries sees these keys.
  ZeroOnThisThread(d_k.Rows(queries));
  ZeroOnThisThread(d_v.Rows(queries));
  ForEachKeyTile(head, queries, [&](Range keys) {
    const Tensor scores = all_scores.Cols({0, keys.size()});
    const Tensor d_scores = all_d_scores.Cols({0, keys.size()});
    multiply({.a = head.Q(queries),
              .b = head.K(keys),
              .transpose_b = true,
              .out = scores});
    multiply(
        {.a = d_out, .b = head.V(keys), .transpose_b = true, .out = d_scores});
    for (int64_t r = 0; r < queries.size(); ++r) {
      const int64_t query = queries.begin + r;
      DifferentiateSoftmax(scores.As<float>(r), d_scores.As<float>(r),
                           keys.size(), head.Visible(query, keys), head.scale,
                           head.LogSumExp(query), expected[r]);
    }
    multiply({.a = scores,
              .b = d_out,
              .transpose_a = true,
              .out = d_v.Rows(keys),
              .accumulate = true});
    multiply({.a = d_scores,
              .b = head.Q(queries),
              .transpose_a = true,
              .out = d_k.Rows(keys),
              .accumulate = true});
    multiply(
        {.a = d_scores, .b = head.K(keys), .out = d_q, .accumulate = true});
  });
  ConvertOnThisThread(d_q, {}, op.d_q.Cols(head.columns).Rows(queries));
}

void ForwardTile(const Head& head, Range queries, const TileKernel& kernel,
                 ThreadScratch& scratch) {
  const int64_t d = head.op.head_size;
  auto* memory = scratch.op.Get<float>(kQueryTile * (kKeyTile + d));
  const Tensor all_scores = FloatMatrix(memory, queries.size(), kKeyTile);
  const Tensor sums =
      FloatMatrix(memory + kQueryTile * kKeyTile, queries.size(), d);
  std::array<RunningSoftmax, kQueryTile> softmax;
  ZeroOnThisThread(sums);
  ForEachKeyTile(head, queries, [&](Range keys) {
    const Tensor scores = all_scores.Cols({0, keys.size()});
    MultiplyOnThisThread({.a = head.Q(queries),
                          .b = head.K(keys),
                          .transpose_b = true,
                          .out = scores},
                         kernel, scratch);
    for (int64_t r = 0; r < queries.size(); ++r) {
      const float correction = AdvanceSoftmax(
          scores.As<float>(r), keys.size(),
          head.Visible(queries.begin + r, keys), head.scale, softmax[r]);
      if (correction != 1) Scale(Row(sums, r), Row(sums, r), d, correction);
    }
    MultiplyOnThisThread(
        {.a = scores, .b = head.V(keys), .out = sums, .accumulate = true},
        kernel, scratch);
  });
  for (int64_t r = 0; r < queries.size(); ++r) {
    const int64_t query = queries.begin + r;
    Scale(Row(sums, r), Row(head.op.out, query, head.columns.begin), d,
          1 / softmax[r].sum);
    head.LogSumExp(query) = softmax[r].largest + std::log(softmax[r].sum);
  }
}

// Sums what the query heads that share a key head left in the workspace.
void GatherKeyGradients(const AttentionBackward& op, int64_t token) {
  const int64_t d = op.forward.head_size;
  const int64_t group = op.d_q.cols / op.d_k.cols;
  for (int64_t col = 0; col < op.d_k.cols; col += d) {
    for (const int64_t part : {0, 1}) {
      float* first = op.workspace.As<float>(token) + 2 * col * group + part * d;
      const Row out(part == 0 ? op.d_k : op.d_v, token, col);
      ForEachVector(d, [&](Lanes at) SIMD_LAMBDA {
        Floats sum = Splat(0);
        for (int64_t h = 0; h < group; ++h)
          sum = hn::Add(sum, Row(first + 2 * h * d).Load(at));
        out.Store(at, sum);
      });
    }
  }
}

Range QueriesOf(const AttentionForward& op, int64_t sequence, int64_t tile) {
  const Range within = Block(op.sequence_length, kQueryTile, tile);
  const int64_t first = sequence * op.sequence_length;
  return {first + within.begin, first + within.end};
}

}  // namespace

void Attend(const AttentionForward& op, Context& context) {
  const int64_t heads = op.log_sum_exp.cols;
  const int64_t tiles = CeilDiv(op.sequence_length, kQueryTile);
  const int64_t sequences = op.q.rows / op.sequence_length;
  context.ForEachTask(sequences * heads * tiles, [&](int64_t task,
                                                     ThreadScratch& scratch) {
    // The last tiles see the most keys, so they start first.
    ForwardTile(Head(op, task / tiles % heads),
                QueriesOf(op, task / tiles / heads, tiles - 1 - task % tiles),
                context.KernelFor(op.q.dtype), scratch);
  });
}

void AttendBackward(const AttentionBackward& op, Context& context) {
  const AttentionForward& in = op.forward;
  const int64_t heads = in.log_sum_exp.cols;
  const int64_t sequences = in.q.rows / in.sequence_length;
  // A task owns a head of a sequence, so it adds to the keys' gradients in
  // order.
  context.ForEachTask(
      sequences * heads, [&](int64_t task, ThreadScratch& scratch) {
        for (int64_t tile = 0; tile < CeilDiv(in.sequence_length, kQueryTile);
             ++tile) {
          BackwardTile(op, Head(in, task % heads),
                       QueriesOf(in, task / heads, tile),
                       context.KernelFor(in.q.dtype), scratch);
        }
      });
  context.ForEachRange(in.q.rows, op.workspace.cols, [&](Range tokens) {
    for (int64_t i = tokens.begin; i < tokens.end; ++i)
      GatherKeyGradients(op, i);
  });
}

}  // namespace lockstep::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace lockstep::cpu {

HWY_EXPORT(Attend);
HWY_EXPORT(AttendBackward);

void Run(const AttentionForward& op, Context& context) {
  HWY_DYNAMIC_DISPATCH(Attend)(op, context);
}

void Run(const AttentionBackward& op, Context& context) {
  HWY_DYNAMIC_DISPATCH(AttendBackward)(op, context);
}

}  // namespace lockstep::cpu
#endif
