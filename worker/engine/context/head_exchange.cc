#include "worker/engine/context/head_exchange.h"

#include <utility>

namespace lockstep {

HeadExchange::HeadExchange(LayerContext& context, const HeadSplit& split,
                           int64_t round)
    : context_(context),
      split_(split),
      round_(round),
      workers_(context.work().context_parallel),
      own_index_(context.peers().index()),
      own_tokens_(context.batch().tokens.cols),
      part_length_(context.batch().sequence_length),
      room_(context.arena()[context.arena().plan().exchange_room]) {}

Tensor HeadExchange::Room(DType dtype, int64_t rows, int64_t cols) {
  const Tensor room =
      Tensor::Dense(room_.At(0, used_bytes_), dtype, rows, cols);
  used_bytes_ += RoundUp(room.bytes(), kExchangeAlignment);
  if (used_bytes_ > room_.cols) {
    context_.stream().Call([] {
      return absl::InternalError("The plan has too little room for heads.");
    });
  }
  return room;
}

Tensor HeadExchange::RoomFor(const Tensor& own, By by) {
  // The first worker has heads in every round.
  return Room(own.dtype, tokens(), ColsOf(0, own.cols, by).size());
}

Tensor HeadExchange::Gather(const Tensor& own, By by) {
  const Tensor whole = RoomFor(own, by);
  const Tensor staging = StagingFor(whole);
  for (int worker = 0; worker < workers_; ++worker) {
    if (const Range cols = ColsOf(worker, own.cols, by); cols.size() > 0)
      context_.stream().Run(Convert{own.Cols(cols), RowsOf(worker, staging)});
  }
  context_.peers().AllToAll(TransfersOf(staging, whole));
  return whole;
}

void HeadExchange::Scatter(const Tensor& whole, const Tensor& own, By by) {
  const Tensor staging = StagingFor(whole);
  PeerTransfers transfers = TransfersOf(staging, whole);
  std::swap(transfers.sends, transfers.receives);
  context_.peers().AllToAll(std::move(transfers));
  for (int worker = 0; worker < workers_; ++worker) {
    const Tensor out = own.Cols(ColsOf(worker, own.cols, by));
    if (out.cols == 0) continue;
    const bool adds =
        by == By::kKeyHead && split_.RepeatsKeyHead(round_, worker);
    context_.stream().Run(Convert{.in = RowsOf(worker, staging),
                                  .out = out,
                                  .addend = adds ? out : Tensor()});
  }
}

Range HeadExchange::HeadsOf(int worker, By by) const {
  return by == By::kHead ? split_.HeadsOf(round_, worker)
                         : split_.KeyHeadsOf(round_, worker);
}

Range HeadExchange::ColsOf(int worker, int64_t all, By by) const {
  const int64_t each =
      all / (by == By::kHead ? split_.heads() : split_.key_heads());
  const Range heads = HeadsOf(worker, by);
  return {heads.begin * each, heads.end * each};
}

Tensor HeadExchange::StagingFor(const Tensor& whole) {
  const int64_t used = used_bytes_;
  const Tensor staging = Room(whole.dtype, whole.rows, whole.cols);
  used_bytes_ = used;
  return staging;
}

Tensor HeadExchange::RowsOf(int worker, const Tensor& staging) const {
  return staging.Rows(Block(tokens(), own_tokens_, worker));
}

PeerTransfers HeadExchange::TransfersOf(const Tensor& staging,
                                        const Tensor& whole) const {
  PeerTransfers transfers;
  for (int worker = 0; worker < workers_; ++worker) {
    for (int64_t i = 0; i < own_tokens_ / part_length_; ++i) {
      if (HeadsOf(worker, By::kHead).size() > 0)
        transfers.sends.push_back(
            {worker, RowsOf(worker, staging)
                         .Rows(Block(own_tokens_, part_length_, i))});
      if (has_heads())
        transfers.receives.push_back(
            {worker,
             whole.Rows(Block(tokens(), part_length_, i * workers_ + worker))});
    }
  }
  return transfers;
}

}  // namespace lockstep
