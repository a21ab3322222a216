#pragma once

#include "plan/head_split.h"
#include "worker/engine/context/peers.h"
#include "worker/engine/layer_context.h"

namespace lockstep {

// One round of a HeadSplit, as in DeepSpeed's Ulysses. It trades all heads of
// this worker's tokens, its *own* tensors, for its heads of all tokens, the
// *whole* ones. Those lie in the plan's exchange room until the next round.
// All of a sequence's workers must make the same calls, with heads or without.
// Ownership: borrows the context.
class HeadExchange {
 public:
  // What an own tensor's columns are evenly divided among.
  enum class By : uint8_t { kHead, kKeyHead };

  HeadExchange(LayerContext& context, const HeadSplit& split, int64_t round);

  bool has_heads() const { return HeadsOf(own_index_, By::kHead).size() > 0; }
  // This worker's share of `all` columns.
  Range ShareOf(int64_t all, By by = By::kHead) const {
    return ColsOf(own_index_, all, by);
  }
  Tensor positions() const {
    return context_.batch().whole_sequences.Rows({0, 1});
  }
  Tensor targets() const {
    return context_.batch().whole_sequences.Rows({1, 2});
  }
  int64_t sequence_length() const { return workers_ * part_length_; }
  int64_t tokens() const { return workers_ * own_tokens_; }

  // These two are dense, and their values undefined.
  Tensor Room(DType dtype, int64_t rows, int64_t cols);
  Tensor RoomFor(const Tensor& own, By by = By::kHead);

  Tensor Gather(const Tensor& own, By by = By::kHead);
  // Over the rounds, a key head gets the sum of all parts that have it.
  void Scatter(const Tensor& whole, const Tensor& own, By by = By::kHead);

 private:
  Range HeadsOf(int worker, By by) const;
  Range ColsOf(int worker, int64_t all, By by) const;
  // Like `whole`, but a worker's rows after another's. It lasts for one call.
  Tensor StagingFor(const Tensor& whole);
  Tensor RowsOf(int worker, const Tensor& staging) const;
  // From the staged side to the whole one.
  PeerTransfers TransfersOf(const Tensor& staging, const Tensor& whole) const;

  LayerContext& context_;
  const HeadSplit split_;
  const int64_t round_;
  const int workers_;
  const int own_index_;
  const int64_t own_tokens_;
  const int64_t part_length_;
  const Tensor room_;
  int64_t used_bytes_ = 0;
};

}  // namespace lockstep
