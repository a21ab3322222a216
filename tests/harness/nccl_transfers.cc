#include "tests/harness/nccl_transfers.h"

#include <cstring>
#include <map>
#include <string>
#include <utility>

#include "tests/harness/device_memory.h"
#include "tests/harness/process_state.h"

namespace lockstep::harness {
namespace {

// Each two ranks swap one message: a description, a zero, and the sent bytes.
class TransferTask {
 public:
  TransferTask(std::vector<NcclTransfer> group, std::shared_ptr<NcclRank> self,
               bool captured)
      : group_(std::move(group)),
        self_(std::move(self)),
        captured_(captured),
        turn_(self_->queued++),
        token_(self_->rank_count > 1 ? State().collective_token : nullptr) {
    ++self_->transfer_groups;
  }

  Progress operator()() {
    if (!self_->mesh) {
      PoisonReceives();  // An aborted group leaves them undefined.
      return Progress::kDone;
    }
    if (turn_ != self_->finished || self_->async_error != ncclSuccess)
      return Progress::kBlocked;
    if (inbox_.empty()) return Start();
    if (!ReceiveAll() || !self_->mesh->Flushed()) return Progress::kBlocked;
    for (const auto& [peer, message] : inbox_) Deliver(peer, message);
    ++self_->finished;
    return Progress::kDone;
  }

 private:
  std::byte* Contents(const NcclTransfer& transfer) const {
    std::byte* contents =
        Translate(transfer.buffer, transfer.bytes(), self_->device);
    if (contents == nullptr)
      Fault(cudaErrorIllegalAddress,
            "transfer: " + DescribeBadRange(transfer.buffer, transfer.bytes()));
    return contents;
  }

  void PoisonReceives() const {
    for (const NcclTransfer& transfer : group_) {
      if (std::byte* output = transfer.sends ? nullptr : Contents(transfer))
        std::memset(output, kPoison, transfer.bytes());
    }
  }

  std::string Listed(int peer, bool sends) const {
    std::string text;
    for (const NcclTransfer& transfer : group_) {
      if (transfer.peer == peer && transfer.sends == sends)
        text += Printed(" %zu of type %d", transfer.count, transfer.type);
    }
    return text;
  }

  // What this rank does with `peer`, or what that must then do with this one.
  std::string Description(int peer, bool own) const {
    return "sends [" + Listed(peer, own) + " ] and receives [" +
           Listed(peer, !own) + (captured_ ? " ], captured" : " ]");
  }

  Progress Start() {
    std::map<int, std::string> outbox;
    for (const NcclTransfer& transfer : group_) {
      std::string& message = outbox[transfer.peer];
      if (message.empty())
        message = Description(transfer.peer, /*own=*/true) + '\0';
      if (!transfer.sends) continue;
      const std::byte* input = Contents(transfer);
      if (input == nullptr) return Progress::kDone;
      message.append(reinterpret_cast<const char*>(input), transfer.bytes());
    }
    for (auto& [peer, message] : outbox) {
      if (peer != self_->rank)
        self_->mesh->Send(peer, std::exchange(message, {}));
    }
    inbox_ = std::move(outbox);
    // Whoever reads them too early must not find a plausible value.
    PoisonReceives();
    return Progress::kUnderWay;
  }

  bool ReceiveAll() {
    for (auto& [peer, message] : inbox_) {
      if (message.empty()) message = self_->mesh->Receive(peer).value_or("");
      if (!message.empty()) continue;
      if (self_->mesh->IsLost(peer)) {
        self_->async_error = ncclRemoteError;
        Explain(Printed("rank %d is gone, so a transfer is stuck", peer));
      }
      return false;
    }
    return true;
  }

  // Real ranks that disagree hang or corrupt data, so this is also a fault.
  void Deliver(int peer, const std::string& message) {
    const std::string wanted = Description(peer, /*own=*/false);
    if (!message.starts_with(wanted + '\0')) {
      self_->async_error = ncclInvalidUsage;
      Fault(cudaErrorLaunchFailure,
            Printed("ranks disagree: rank %d expects `%s` of rank %d, which "
                    "runs `%s`",
                    self_->rank, wanted.c_str(), peer, message.c_str()));
      return;
    }
    const char* next = message.data() + wanted.size() + 1;
    for (const NcclTransfer& transfer : group_) {
      if (transfer.peer != peer || transfer.sends) continue;
      if (std::byte* output = Contents(transfer))
        std::memcpy(output, next, transfer.bytes());
      next += transfer.bytes();
    }
  }

  std::vector<NcclTransfer> group_;
  std::shared_ptr<NcclRank> self_;
  bool captured_;
  int64_t turn_;
  std::shared_ptr<int> token_;
  std::map<int, std::string> inbox_;  // By peer; empty until it has come.
};

}  // namespace

ncclResult_t CheckTransfer(const NcclTransfer& transfer, const NcclRank& self) {
  if (transfer.bytes() == 0)
    return Refuse(ncclInvalidArgument, "that type or count is not emulated");
  if (transfer.peer < 0 || transfer.peer >= self.rank_count)
    return Refuse(ncclInvalidArgument, "there is no such peer");
  if (Translate(transfer.buffer, transfer.bytes(), self.device) == nullptr)
    return Refuse(ncclInvalidArgument,
                  DescribeBadRange(transfer.buffer, transfer.bytes()));
  return ncclSuccess;
}

ncclResult_t CheckTransferGroup(const std::vector<NcclTransfer>& group) {
  for (const NcclTransfer& one : group) {
    for (const NcclTransfer& other : group) {
      if (!one.sends && &one != &other &&
          Overlap(one.buffer, one.bytes(), other.buffer, other.bytes()))
        return Refuse(ncclInvalidArgument,
                      "a receive overlaps another of its group's buffers");
    }
  }
  return ncclSuccess;
}

Work TransferWork(const std::vector<NcclTransfer>& group,
                  const std::shared_ptr<NcclRank>& self, bool captured) {
  return [group, self, token = captured ? self->graph_token : nullptr] {
    return TransferTask(group, self, token != nullptr);
  };
}

}  // namespace lockstep::harness
