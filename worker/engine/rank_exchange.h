#pragma once

#include <array>
#include <cstring>
#include <vector>

#include "worker/engine/rank_streams.h"

namespace lockstep {

// Lets the ranks tell one another small things between steps. All must make the
// same calls, which return when they are done. Ownership: borrows its
// arguments.
class RankExchange {
 public:
  using Message = std::array<char, 64>;

  // `table` has a row of a Message's size for each rank.
  RankExchange(RankStreams& streams, const Tensor& table)
      : streams_(streams), table_(table) {}

  // Every rank's, by rank.
  template <typename Value>
  absl::StatusOr<std::vector<Value>> AllGather(const Value& own) const {
    Message message{};
    static_assert(std::is_trivially_copyable_v<Value> &&
                  sizeof(Value) <= sizeof(message));
    std::memcpy(message.data(), &own, sizeof(Value));
    ASSIGN_OR_RETURN(const std::vector<Message> all, GatherMessages(message));
    std::vector<Value> values(all.size());
    for (size_t i = 0; i < all.size(); ++i)
      std::memcpy(static_cast<void*>(&values[i]), all[i].data(), sizeof(Value));
    return values;
  }

  absl::Status Barrier() const { return GatherMessages({}).status(); }

 private:
  absl::StatusOr<std::vector<Message>> GatherMessages(
      const Message& own) const {
    CommunicationLane& lane = streams_.lane();
    std::vector<Message> all(table_.rows);
    streams_.compute().Copy(own.data(), table_.At(lane.rank()), sizeof(own));
    lane.FollowCompute();
    lane.AllGather(CommunicationLane::Among::kAll, table_);
    lane.AwaitAll();
    RETURN_IF_ERROR(streams_.Download(table_, all.data()));
    return all;
  }

  RankStreams& streams_;
  const Tensor table_;
};

}  // namespace lockstep
