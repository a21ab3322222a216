// The gated delta rule in chunks of 64 tokens. Within one, vectors scale rows,
// `low` keeps what is strictly below the diagonal, and Γ[i][j] is the decay
// from token j to token i: 0 if j > i, or if a document starts between them.
// `a` is the decay from before the chunk, and `c` is Γ's last row. So chunks
// are fixed, wherever documents start. With the scale in Q,
//
//   T = (I + low(βKKᵀ ∘ Γ))⁻¹;  P = QKᵀ ∘ Γ                   chunk_matrices.h
//
//   N = Tβ(V - aKS);  O = aQS + PN;  S' = a_last·S + Kᵀ(cN)    chunk_sweeps.h
//   Z = Tᵀ(PᵀdO + cK·dS');  dS = a_last·dS' + Qᵀ(a·dO) - Kᵀ(βaZ)
//
//   M = dO·Nᵀ ∘ Γ;  F = -low(ZNᵀ ∘ Γ);  dV = βZ               chunk_gradients.h
//   dQ = a·dO·Sᵀ + MK;  X = FK - aZSᵀ;  Y = cN·dS'ᵀ + MᵀQ + (βF)ᵀK
//   dK = βX + Y;  dβ = dot(Z, V) + dot(K, X)
//   d_log_decay = sum(dS' ∘ S') + the later rows' dot(Q, dQ) + dot(K, βX - Y)
#include "kernels/cuda/launch.h"
#include "kernels/cuda/linear_attention/chunk_gradients.h"
#include "kernels/cuda/linear_attention/chunk_matrices.h"
#include "kernels/cuda/linear_attention/chunk_sweeps.h"
#include "kernels/cuda/linear_attention/chunked_delta_rule.h"

namespace lockstep::cuda::delta {
namespace {

// Keys are padded to one of these.
constexpr int kNarrowHead = 32;
constexpr int kWideHead = 128;

bool FitsChunks(const DeltaRuleBackward& op) {
  const DeltaRuleForward& in = op.forward;
  const DeltaRuleShape shape = in.shape();
  return in.q.dtype == DType::kBF16 && shape.sequence_length > 1 &&
         shape.key_size % kChunk == 0 && shape.value_size % kChunk == 0 &&
         shape.key_size <= kWideHead &&
         Vectorizes(kChunk, {in.q, in.k, in.v, in.out, op.d_out, op.d_q, op.d_k,
                             op.d_v});
}

ChunkArgs ArgsOf(const DeltaRuleBackward& op, const DeltaPass& pass) {
  ChunkArgs a(op, pass);
  float* scratch = pass.scratch;
  const auto for_each_chunk = [&](int rows, int cols) {
    return Matrix<Bf16>{
        TakeScratch<Bf16>(scratch, a.all_chunks() * rows * cols), cols};
  };
  a.decays = TakeScratch<Decays>(scratch, a.all_chunks());
  a.inverses = for_each_chunk(kTokens, kTokens);
  a.scores = for_each_chunk(kTokens, kTokens);
  if (pass.goal != DeltaPass::Goal::kGradients) return a;
  a.states = for_each_chunk(a.value_size, a.key_size);
  a.d_states = for_each_chunk(a.value_size, a.key_size);
  a.updates = for_each_chunk(kTokens, a.value_size);
  a.d_updates = for_each_chunk(kTokens, a.value_size);
  return a;
}

template <int D>
cudaError_t RunPass(const ChunkArgs& a, const Queue& queue) {
  const Grid sweeps{.blocks = int64_t{a.sequences} * a.heads,
                    .blocks_y = CeilDiv(a.value_size, kSweepCols),
                    .threads = kSweepThreads,
                    .shared_bytes = sizeof(SweepTiles<D>)};
  cudaError_t error = Launch(queue, ChunkMatricesKernel<D>,
                             {.blocks = a.all_chunks(),
                              .threads = kMatrixThreads,
                              .shared_bytes = sizeof(MatrixTiles<D>)},
                             a);
  if (error != cudaSuccess) return error;
  error = Launch(queue, ChunkForwardKernel<D>, sweeps, a);
  if (error != cudaSuccess || a.states.data == nullptr) return error;
  error = Launch(queue, ChunkBackwardKernel<D>, sweeps, a);
  if (error != cudaSuccess) return error;
  return Launch(queue, ChunkGradientsKernel<D>,
                {.blocks = int64_t{a.sequences} * a.chunks,
                 .blocks_y = a.heads / a.group,
                 .threads = kGradientThreads,
                 .shared_bytes = sizeof(GradientTiles<D>)},
                a);
}

cudaError_t RunPasses(const DeltaRuleBackward& op,
                      const std::vector<DeltaPass>& passes,
                      const Queue& queue) {
  for (const DeltaPass& pass : passes) {
    const ChunkArgs a = ArgsOf(op, pass);
    const cudaError_t error = a.key_size <= kNarrowHead
                                  ? RunPass<kNarrowHead>(a, queue)
                                  : RunPass<kWideHead>(a, queue);
    if (error != cudaSuccess) return error;
  }
  return cudaSuccess;
}

}  // namespace
}  // namespace lockstep::cuda::delta

namespace lockstep::cuda {

cudaError_t RunInChunks(const DeltaRuleForward& op, const Queue& queue) {
  if (!delta::FitsChunks({.forward = op})) return cuda::Run(op, queue);
  return delta::RunPasses({.forward = op}, PassesOf(op), queue);
}

cudaError_t RunInChunks(const DeltaRuleBackward& op, const Queue& queue) {
  if (!delta::FitsChunks(op)) return cuda::Run(op, queue);
  return delta::RunPasses(op, PassesOf(op), queue);
}

}  // namespace lockstep::cuda
