#include "tests/harness/nccl_collective.h"

#include <algorithm>
#include <cstring>
#include <optional>
#include <utility>
#include <vector>

#include "tests/harness/device_memory.h"
#include "tests/harness/process_state.h"

namespace lockstep::harness {
namespace {

// A message starts with a description of its collective, padded to this.
constexpr size_t kDescriptionBytes = 128;

size_t ShareBytes(const Collective& c) {
  return c.count * NcclTypeBytes(c.type);
}

size_t SendBytes(const Collective& c, int ranks) {
  return ShareBytes(c) * (c.function == kReduceScatter ? ranks : 1);
}

size_t ReceiveBytes(const Collective& c, int ranks) {
  return ShareBytes(c) * (c.function == kAllGather ? ranks : 1);
}

bool IsInPlace(const Collective& c, int rank) {
  const auto* send = static_cast<const std::byte*>(c.send);
  const auto* receive = static_cast<const std::byte*>(c.receive);
  const size_t offset = c.function == kAllReduce ? 0 : rank * ShareBytes(c);
  return c.function == kAllGather ? send == receive + offset
                                  : receive == send + offset;
}

class CollectiveTask {
 public:
  CollectiveTask(const Collective& collective, std::shared_ptr<NcclRank> self,
                 bool captured)
      : collective_(collective),
        self_(std::move(self)),
        captured_(captured),
        turn_(self_->queued++),
        number_(turn_ - self_->transfer_groups),
        token_(self_->rank_count > 1 ? State().collective_token : nullptr) {}

  Progress operator()() {
    if (!self_->mesh) {
      PoisonOutput();  // An aborted collective leaves it undefined.
      return Progress::kDone;
    }
    if (turn_ != self_->finished || self_->async_error != ncclSuccess) {
      return Progress::kBlocked;
    }
    if (own_message_.empty()) return Start();
    if (!messages_) messages_ = self_->mesh->ReceiveFromAll();
    if (!messages_) {
      if (const int peer = self_->mesh->LostPeer(); peer >= 0) {
        self_->async_error = ncclRemoteError;
        Explain(Printed("rank %d is gone, so %s is stuck", peer,
                        own_message_.c_str()));
      }
      return Progress::kBlocked;
    }
    // Otherwise this process could exit while a peer still needs its input.
    if (!self_->mesh->Flushed()) return Progress::kBlocked;
    (*messages_)[self_->rank] = std::move(own_message_);
    if (RanksAgree()) Finish();
    ++self_->finished;
    return Progress::kDone;
  }

 private:
  std::byte* Contents(const void* buffer, size_t bytes) const {
    std::byte* contents = Translate(buffer, bytes, self_->device);
    if (contents == nullptr) {
      Fault(cudaErrorIllegalAddress,
            "collective: " + DescribeBadRange(buffer, bytes));
    }
    return contents;
  }

  void PoisonOutput() const {
    const size_t bytes = ReceiveBytes(collective_, self_->rank_count);
    if (std::byte* output = Contents(collective_.receive, bytes)) {
      std::memset(output, kPoison, bytes);
    }
  }

  Progress Start() {
    const Collective& c = collective_;
    const size_t bytes = SendBytes(c, self_->rank_count);
    const std::byte* input = Contents(c.send, bytes);
    if (input == nullptr) return Progress::kDone;
    own_message_ =
        Printed("%s %ld (count %zu, type %d, op %d, %s, %s)",
                kNcclFunctionNames[c.function], number_, c.count, c.type, c.op,
                c.algorithm == NcclAlgorithm::kTree ? "tree" : "ring",
                captured_ ? "captured" : "not captured");
    own_message_.resize(kDescriptionBytes);
    own_message_.append(reinterpret_cast<const char*>(input), bytes);
    self_->mesh->SendToAll(own_message_);
    // Whoever reads the output too early must not find a plausible value.
    if (self_->rank_count > 1) PoisonOutput();
    return Progress::kUnderWay;
  }

  // Real ranks that disagree hang or corrupt data, so this is also a fault.
  bool RanksAgree() {
    const char* own = (*messages_)[self_->rank].c_str();
    for (int peer = 0; peer < self_->rank_count; ++peer) {
      const char* theirs = (*messages_)[peer].c_str();
      if (std::strcmp(own, theirs) == 0) continue;
      self_->async_error = ncclInvalidUsage;
      Fault(cudaErrorLaunchFailure,
            Printed("ranks disagree: rank %d runs %s but rank %d runs %s",
                    self_->rank, own, peer, theirs));
      return false;
    }
    return true;
  }

  void Finish() {
    const Collective& c = collective_;
    std::byte* output = Contents(c.receive, ReceiveBytes(c, self_->rank_count));
    if (output == nullptr) return;
    const size_t share = ShareBytes(c);
    const int owner = c.function == kReduceScatter ? self_->rank : 0;
    std::vector<std::byte*> inputs;
    for (std::string& message : *messages_) {
      inputs.push_back(reinterpret_cast<std::byte*>(message.data()) +
                       kDescriptionBytes + owner * share);
    }
    if (c.function != kAllGather) {
      std::vector<std::byte*> ordered;
      ordered.reserve(inputs.size());
      for (const int rank : self_->ring) ordered.push_back(inputs[rank]);
      const auto last =
          std::ranges::find(self_->ring, owner) - self_->ring.begin();
      ReduceInputs(ordered, c.count, c.type, c.op, c.algorithm,
                   static_cast<int>(last), output);
      return;
    }
    for (size_t i = 0; i < inputs.size(); ++i) {
      std::memcpy(output + i * share, inputs[i], share);
    }
  }

  Collective collective_;
  std::shared_ptr<NcclRank> self_;
  bool captured_;
  int64_t turn_;
  int64_t number_;  // The same on every rank.
  std::shared_ptr<int> token_;
  std::string own_message_;
  std::optional<std::vector<std::string>> messages_;
};

}  // namespace

ncclResult_t CheckCollective(const Collective& collective,
                             const NcclRank& self) {
  const Collective& c = collective;
  const size_t element_bytes = NcclTypeBytes(c.type);
  if (element_bytes == 0 || c.op < ncclSum || c.op > ncclMin) {
    return Refuse(ncclInvalidArgument,
                  "the type or operator is unknown or not emulated");
  }
  if (c.count == 0) return ncclSuccess;
  const size_t send_bytes = SendBytes(c, self.rank_count);
  const size_t receive_bytes = ReceiveBytes(c, self.rank_count);
  using Buffer = std::pair<const void*, size_t>;
  for (const auto& [buffer, bytes] :
       {Buffer(c.send, send_bytes), Buffer(c.receive, receive_bytes)}) {
    if (Translate(buffer, bytes, self.device) == nullptr) {
      return Refuse(ncclInvalidArgument, DescribeBadRange(buffer, bytes));
    }
    if (reinterpret_cast<uintptr_t>(buffer) % element_bytes != 0) {
      return Refuse(ncclInvalidArgument, "a buffer is misaligned for its type");
    }
  }
  if (Overlap(c.send, send_bytes, c.receive, receive_bytes) &&
      !IsInPlace(c, self.rank)) {
    return Refuse(ncclInvalidArgument,
                  "the buffers overlap but are not in place for this rank");
  }
  return ncclSuccess;
}

Work CollectiveWork(const Collective& collective,
                    const std::shared_ptr<NcclRank>& self, bool captured) {
  return [collective, self, token = captured ? self->graph_token : nullptr] {
    return CollectiveTask(collective, self, token != nullptr);
  };
}

}  // namespace lockstep::harness
