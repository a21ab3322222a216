// The gated delta rule in chunks, in FP32. A task takes one key head of one
// sequence, with its value heads. Within a chunk, vectors scale rows, and
//   Γ[i][j]  is the decay from token j to token i: 0 if j > i, or if a document
//            starts between them. `a` is the decay from before the chunk, and
//            `c` is Γ's last row.
//   N = (I + low(βKKᵀ ∘ Γ))⁻¹ β(V - aKS)   what each token writes to the state
//   O = aQS + (QKᵀ ∘ Γ)N                    with the scale in Q
//   S' = a_last·S + Kᵀ(cN)
// where `low` keeps what is strictly below the diagonal.
#include <algorithm>
#include <array>
#include <cmath>

#include "kernels/cpu/cpu_ops.h"
#include "kernels/cpu/matmul.h"
#include "kernels/cpu/scratch_cutter.h"
#include "kernels/delta_rule_passes.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/cpu/delta_rule.cc"
#include <hwy/foreach_target.h>

#include "kernels/cpu/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace lockstep::cpu::HWY_NAMESPACE {

namespace {

// The work within a chunk grows with its length, and a CPU's tiles are short.
constexpr int64_t kChunk = kDeltaChunk / 2;
using PerToken = std::array<float, kChunk>;

// The tensors of these helpers are FP32.
HWY_INLINE Row RowOf(const Tensor& t, int64_t row) {
  return Row(reinterpret_cast<float*>(t.data) + row * t.stride);
}

HWY_INLINE void AddMultiple(Row in, float factor, Row out, int64_t size) {
  ForEachVector(size, [&](Lanes at) SIMD_LAMBDA {
    out.Store(at, hn::MulAdd(in.Load(at), Splat(factor), out.Load(at)));
  });
}

// out = factors · in + addend, which is optional.
HWY_NOINLINE void ScaleRows(const PerToken& factors, const Tensor& in,
                            const Tensor& out, const Tensor& addend = {}) {
  for (int64_t i = 0; i < in.rows; ++i) {
    const Row from = RowOf(in, i);
    const Row plus = RowOf(addend, i);
    const Row to = RowOf(out, i);
    const Floats factor = Splat(factors[i]);
    ForEachVector(in.cols, [&](Lanes at) SIMD_LAMBDA {
      to.Store(at, hn::MulAdd(from.Load(at), factor,
                              plus.present() ? plus.Load(at) : Splat(0)));
    });
  }
}

HWY_NOINLINE float DotOfRow(const Tensor& a, const Tensor& b, int64_t row) {
  Floats sum = Splat(0);
  ForEachVector(a.cols, [&](Lanes at) SIMD_LAMBDA {
    sum = hn::MulAdd(RowOf(a, row).Load(at), RowOf(b, row).Load(at), sum);
  });
  return SumOf(sum);
}

// x = (I + low(lower))⁻¹ x
HWY_NOINLINE void Solve(const Tensor& lower, const Tensor& x) {
  for (int64_t j = 0; j < x.rows; ++j) {
    for (int64_t i = j + 1; i < x.rows; ++i)
      AddMultiple(RowOf(x, j), -lower.As<float>(i)[j], RowOf(x, i), x.cols);
  }
}

// x = (I + low(lower))⁻ᵀ x
HWY_NOINLINE void SolveTransposed(const Tensor& lower, const Tensor& x) {
  for (int64_t i = x.rows - 1; i > 0; --i) {
    for (int64_t j = 0; j < i; ++j)
      AddMultiple(RowOf(x, i), -lower.As<float>(i)[j], RowOf(x, j), x.cols);
  }
}

// Two matrices of a row a token, one above the other, so that one matmul
// serves both.
struct Stacked {
  Stacked(const Tensor& room, int64_t tokens)
      : both(room.Rows({0, 2 * tokens})),
        upper(room.Rows({0, tokens})),
        lower(room.Rows({tokens, 2 * tokens})) {}

  Tensor both;
  Tensor upper;
  Tensor lower;
};

// A task's scratch memory.
struct Room {
  Room(ScratchCutter& cutter, const DeltaRuleShape& shape)
      : states(TensorStack::Of(
            cutter.Sums(shape.value_heads / shape.key_heads * shape.key_size,
                        shape.value_size),
            shape.value_heads / shape.key_heads)),
        keys(cutter.Sums(2 * kChunk, shape.key_size)),
        d_keys(cutter.Sums(2 * kChunk, shape.key_size)),
        d_keys_of_head(cutter.Sums(2 * kChunk, shape.key_size)),
        d_written_keys(cutter.Sums(kChunk, shape.key_size)),
        scores(cutter.Sums(2 * kChunk, kChunk)),
        masked(cutter.Sums(2 * kChunk, kChunk)),
        decays(cutter.Sums(kChunk, kChunk)),
        reads(cutter.Sums(2 * kChunk, shape.value_size)),
        values(cutter.Sums(kChunk, shape.value_size)),
        updates(cutter.Sums(kChunk, shape.value_size)) {}

  TensorStack states;  // Or their gradients; one for each value head.
  Tensor keys;
  Tensor d_keys;
  Tensor d_keys_of_head;
  Tensor d_written_keys;
  Tensor scores;
  Tensor masked;
  Tensor decays;
  Tensor reads;
  Tensor values;
  Tensor updates;
};

// One chunk of one key head. Its value heads take turns, each from SelectHead.
class Chunk {
 public:
  Chunk(const DeltaRuleBackward& op, Range tokens, int64_t key_head,
        const Room& room, const TileKernel& kernel, ThreadScratch& scratch)
      : op_(op),
        in_(op.forward),
        tokens_(tokens),
        n_(tokens.size()),
        key_cols_(Block(in_.q.cols, in_.key_size, key_head)),
        kernel_(kernel),
        scratch_(scratch),
        keys_(room.keys, n_),
        d_keys_(room.d_keys, n_),
        d_keys_of_head_(room.d_keys_of_head, n_),
        d_written_keys_(room.d_written_keys.Rows({0, n_})),
        scores_(room.scores.Cols({0, n_}), n_),
        masked_(room.masked.Cols({0, n_}), n_),
        decays_(room.decays),
        reads_(room.reads, n_),
        values_(room.values.Rows({0, n_})),
        updates_(room.updates.Rows({0, n_})) {
    ConvertOnThisThread(KeysIn(in_.q), {}, keys_.upper);
    ConvertOnThisThread(KeysIn(in_.k), {}, keys_.lower);
    ScaleOnThisThread(keys_.upper, in_.scale);
    Product({.a = keys_.both,
             .b = keys_.lower,
             .transpose_b = true,
             .out = scores_.both});
  }

  void SelectHead(int64_t head) {
    head_ = head;
    for (int64_t i = 0; i < n_; ++i) {
      const int64_t token = tokens_.begin + i;
      const float decay = StartsDocument(i)
                              ? 0
                              : std::exp(in_.log_decay.As<float>(token)[head]);
      auto* const row = decays_.As<float>(i);
      for (int64_t j = 0; j < i; ++j) row[j] = decay * row[j - decays_.stride];
      row[i] = 1;
      std::fill(row + i + 1, row + kChunk, 0.0F);
      a_[i] = i == 0 ? decay : a_[i - 1] * decay;
      minus_a_[i] = -a_[i];
      beta_[i] = in_.beta.As<float>(token)[head];
    }
    std::copy_n(decays_.As<float>(n_ - 1), n_, c_.begin());
    Mask(scores_, masked_);
    ScaleRows(beta_, masked_.lower, masked_.lower);
    ConvertOnThisThread(ValuesIn(in_.v), {}, values_);
  }

  // Takes `state` past the chunk.
  void Advance(const Tensor& state, bool with_results) {
    FindUpdates(state, with_results);
    if (with_results) {
      ScaleRows(a_, reads_.upper, reads_.upper);
      Product({.a = masked_.upper,
               .b = updates_,
               .out = reads_.upper,
               .accumulate = true});
      ConvertOnThisThread(reads_.upper, {}, ValuesIn(in_.out));
    }
    ScaleRows(c_, updates_, updates_);
    ScaleOnThisThread(state, a_[n_ - 1]);
    Product({.a = keys_.lower,
             .b = updates_,
             .transpose_a = true,
             .out = state,
             .accumulate = true});
  }

  void ZeroKeyGradients() const { ZeroOnThisThread(d_keys_.both); }

  // Takes `d_state` from after the chunk to before it, where `state` is.
  //   Z = (I + low(βKKᵀ ∘ Γ))⁻ᵀ ((QKᵀ ∘ Γ)ᵀdO + cK·dS');  dV = βZ
  //   M = dO·Nᵀ ∘ Γ;  F = -low(ZNᵀ ∘ Γ)
  //   dQ = a·dO·Sᵀ + MK;  X = FK - aZSᵀ;  Y = cN·dS'ᵀ + MᵀQ + (βF)ᵀK
  //   dK = βX + Y;  dS = a_last·dS' + Qᵀ(a·dO) - Kᵀ(βaZ)
  void Differentiate(const Tensor& state, const Tensor& d_state) {
    FindUpdates(state, /*with_results=*/false);
    const Stacked& d_out_and_z = reads_;
    const Tensor& z = d_out_and_z.lower;
    const Tensor& y = d_written_keys_;
    FindValueGradients(d_state);

    const Stacked& m_and_f = masked_;
    Product({.a = d_out_and_z.both,
             .b = updates_,
             .transpose_b = true,
             .out = m_and_f.both});
    Mask(m_and_f, m_and_f);
    ScaleOnThisThread(m_and_f.lower, -1);
    for (int64_t i = 0; i < n_; ++i) m_and_f.lower.As<float>(i)[i] = 0;

    ScaleRows(c_, updates_, updates_);
    Product({.a = updates_, .b = d_state, .transpose_b = true, .out = y});
    ScaleOnThisThread(d_state, a_[n_ - 1]);
    float final_overlap = 0;  // The sum of dS' ∘ S'.
    for (int64_t i = 0; i < state.rows; ++i)
      final_overlap += DotOfRow(state, d_state, i);
    for (int64_t i = 0; i < n_; ++i)
      final_overlap += DotOfRow(keys_.lower, y, i);

    ScaleRows(a_, d_out_and_z.upper, d_out_and_z.upper);
    ScaleRows(minus_a_, z, z);
    Product({.a = d_out_and_z.both,
             .b = state,
             .transpose_b = true,
             .out = d_keys_of_head_.both});
    Product({.a = m_and_f.both,
             .b = keys_.lower,
             .out = d_keys_of_head_.both,
             .accumulate = true});
    ScaleRows(beta_, z, z);
    Product({.a = keys_.both,
             .b = d_out_and_z.both,
             .transpose_a = true,
             .out = d_state,
             .accumulate = true});
    ScaleRows(beta_, m_and_f.lower, m_and_f.lower);
    Product({.a = m_and_f.both,
             .b = keys_.both,
             .transpose_a = true,
             .out = y,
             .accumulate = true});

    StoreGateGradients(final_overlap);
    ScaleRows(beta_, d_keys_of_head_.lower, d_keys_of_head_.lower, y);
    ConvertOnThisThread(d_keys_of_head_.both, d_keys_.both, d_keys_.both);
  }

  void StoreKeyGradients() const {
    ScaleOnThisThread(d_keys_.upper, in_.scale);
    ConvertOnThisThread(d_keys_.upper, {}, KeysIn(op_.d_q));
    ConvertOnThisThread(d_keys_.lower, {}, KeysIn(op_.d_k));
  }

 private:
  Tensor KeysIn(const Tensor& t) const {
    return t.Rows(tokens_).Cols(key_cols_);
  }
  Tensor ValuesIn(const Tensor& t) const {
    return t.Rows(tokens_).Cols(Block(t.cols, values_.cols, head_));
  }
  bool StartsDocument(int64_t i) const {
    return in_.positions.As<int32_t>()[tokens_.begin + i] == 0;
  }

  HWY_NOINLINE void Product(const MatMul& op) const {
    MultiplyBlock(op, {0, op.out.rows}, {0, op.out.cols}, kernel_, scratch_);
  }

  HWY_NOINLINE void Mask(const Stacked& in, const Stacked& out) const {
    for (int64_t i = 0; i < 2 * n_; ++i) {
      ForEachVector(n_, [&](Lanes at) SIMD_LAMBDA {
        RowOf(out.both, i)
            .Store(at, hn::Mul(RowOf(in.both, i).Load(at),
                               RowOf(decays_, i % n_).Load(at)));
      });
    }
  }

  // N, and for the results QS.
  void FindUpdates(const Tensor& state, bool with_results) {
    Product({.a = with_results ? keys_.both : keys_.lower,
             .b = state,
             .out = with_results ? reads_.both : reads_.lower});
    ScaleRows(minus_a_, reads_.lower, updates_, values_);
    ScaleRows(beta_, updates_, updates_);
    Solve(masked_.lower, updates_);
  }

  // Leaves dO and Z in `reads_`, and stores dV.
  void FindValueGradients(const Tensor& d_state) {
    const Tensor& z = reads_.lower;
    ConvertOnThisThread(ValuesIn(op_.d_out), {}, reads_.upper);
    Product({.a = keys_.lower, .b = d_state, .out = z});
    ScaleRows(c_, z, z);
    Product({.a = masked_.upper,
             .b = reads_.upper,
             .transpose_a = true,
             .out = z,
             .accumulate = true});
    SolveTransposed(masked_.lower, z);
    for (int64_t i = 0; i < n_; ++i) z_dot_v_[i] = DotOfRow(z, values_, i);
    ScaleRows(beta_, z, values_);
    ConvertOnThisThread(values_, {}, ValuesIn(op_.d_v));
  }

  // A token's decay acts on its own and every later token of its document.
  void StoreGateGradients(float final_overlap) const {
    float d_log_decay = final_overlap;
    for (int64_t i = n_ - 1; i >= 0; --i) {
      const float k_dot_x = DotOfRow(keys_.lower, d_keys_of_head_.lower, i);
      d_log_decay += DotOfRow(keys_.upper, d_keys_of_head_.upper, i) +
                     beta_[i] * k_dot_x -
                     DotOfRow(keys_.lower, d_written_keys_, i);
      if (StartsDocument(i)) d_log_decay = 0;
      op_.d_log_decay.As<float>(tokens_.begin + i)[head_] = d_log_decay;
      op_.d_beta.As<float>(tokens_.begin + i)[head_] = z_dot_v_[i] + k_dot_x;
    }
  }

  const DeltaRuleBackward& op_;
  const DeltaRuleForward& in_;
  const Range tokens_;
  const int64_t n_;
  const Range key_cols_;
  const TileKernel& kernel_;
  ThreadScratch& scratch_;
  const Stacked keys_;            // Q and K
  const Stacked d_keys_;          // dQ and dK, summed over the value heads
  const Stacked d_keys_of_head_;  // dQ and X
  const Tensor d_written_keys_;   // Y
  const Stacked scores_;          // QKᵀ and KKᵀ
  const Stacked masked_;          // QKᵀ ∘ Γ and βKKᵀ ∘ Γ
  const Tensor decays_;           // Γ
  const Stacked reads_;           // QS and KS
  const Tensor values_;
  const Tensor updates_;  // N
  int64_t head_ = 0;
  PerToken a_{};
  PerToken minus_a_{};
  PerToken c_{};
  PerToken beta_{};
  PerToken z_dot_v_{};
};

}  // namespace

// A forward op comes inside a backward one that has nothing else.
void RunDeltaTask(const DeltaRuleBackward& op, const DeltaPass& pass,
                  int64_t task, const TileKernel& kernel,
                  ThreadScratch& scratch) {
  const DeltaRuleShape shape = op.forward.shape();
  const Room room = ScratchCutter::Cut<Room>(
      kernel, shape,
      scratch.op.Get<Cell>(ScratchCutter::SizeOf<Room>(kernel, shape)));

  const int64_t group = room.states.count;
  const int64_t key_head = task % shape.key_heads;
  const int64_t first =
      pass.tokens.begin + task / shape.key_heads * pass.length();
  const int64_t chunks = CeilDiv(pass.length(), kChunk);
  const auto chunk_at = [&](int64_t index) HWY_ATTR {
    return Chunk(op, Block(pass.length(), kChunk, index).Shifted(first),
                 key_head, room, kernel, scratch);
  };
  const auto states_at = [&](const float* all, int64_t index) {
    const int64_t rows = group * shape.key_size;
    return Tensor::Dense(
        const_cast<float*>(all + index * rows * shape.value_size), DType::kF32,
        rows, shape.value_size);
  };
  const Tensor states = room.states.first.Rows({0, group * shape.key_size});
  const auto load = [&](const float* all) {
    all == nullptr ? ZeroOnThisThread(states)
                   : ConvertOnThisThread(states_at(all, key_head), {}, states);
  };
  const auto store = [&](float* all, int64_t index) {
    if (all != nullptr) ConvertOnThisThread(states, {}, states_at(all, index));
  };

  const bool differentiates = pass.goal == DeltaPass::Goal::kGradients;
  load(op.forward.positions.As<int32_t>()[first] == 0 ? nullptr : pass.state);
  for (int64_t index = 0; index < chunks; ++index) {
    if (differentiates) store(pass.scratch, task * chunks + index);
    if (differentiates && index + 1 == chunks) break;
    Chunk chunk = chunk_at(index);
    for (int64_t head = 0; head < group; ++head) {
      chunk.SelectHead(key_head * group + head);
      chunk.Advance(room.states[head], pass.goal == DeltaPass::Goal::kResults);
    }
  }
  if (!differentiates) return store(pass.final_state, key_head);

  load(pass.d_final_state);
  for (int64_t index = chunks - 1; index >= 0; --index) {
    const TensorStack before =
        TensorStack::Of(states_at(pass.scratch, task * chunks + index), group);
    Chunk chunk = chunk_at(index);
    chunk.ZeroKeyGradients();
    for (int64_t head = 0; head < group; ++head) {
      chunk.SelectHead(key_head * group + head);
      chunk.Differentiate(before[head], room.states[head]);
    }
    chunk.StoreKeyGradients();
  }
  store(pass.d_state, key_head);
}

}  // namespace lockstep::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace lockstep::cpu {

HWY_EXPORT(RunDeltaTask);

namespace {

void RunPasses(const DeltaRuleBackward& op,
               const std::vector<DeltaPass>& passes, Context& context) {
  const TileKernel& kernel = context.KernelFor(DType::kF32);
  for (const DeltaPass& pass : passes) {
    context.ForEachTask(pass.sequences * op.forward.shape().key_heads,
                        [&](int64_t task, ThreadScratch& scratch) {
                          HWY_DYNAMIC_DISPATCH(RunDeltaTask)
                          (op, pass, task, kernel, scratch);
                        });
  }
}

}  // namespace

void Run(const DeltaRuleForward& op, Context& context) {
  RunPasses({.forward = op}, PassesOf(op), context);
}

void Run(const DeltaRuleBackward& op, Context& context) {
  RunPasses(op, PassesOf(op), context);
}

}  // namespace lockstep::cpu
#endif
