#include "comm/gloo_communicator.h"

#include <gloo/allgather.h>
#include <gloo/allreduce.h>

#include <algorithm>
#include <atomic>
#include <cstring>
#include <stdexcept>
#include <vector>

#include "base/half.h"
#include "base/network.h"
#include "comm/gang_addresses.h"
#include "comm/gloo_transport.h"

namespace lockstep {
namespace {

std::atomic<int64_t> collectives_entered = 0;

// Gloo reports failure by throwing, and nothing outside this file catches.
template <typename Function>
absl::Status Catching(const Function& function) {
  try {
    function();
    return absl::OkStatus();
  } catch (const std::exception& error) {
    return absl::UnavailableError(error.what());
  }
}

// T is the element's type, with uint16_t for BF16, which Gloo lacks.
template <typename T>
void AddArrays(void* sum, const void* a, const void* b, size_t count) {
  for (size_t i = 0; i < count; ++i) {
    const T x = static_cast<const T*>(a)[i];
    const T y = static_cast<const T*>(b)[i];
    if constexpr (std::is_same_v<T, uint16_t>) {
      static_cast<T*>(sum)[i] = FloatToBf16(Bf16ToFloat(x) + Bf16ToFloat(y));
    } else {
      static_cast<T*>(sum)[i] = x + y;
    }
  }
}

class GlooCommunicator final : public Communicator {
 public:
  GlooCommunicator(GangOptions options, std::shared_ptr<gloo::Context> context)
      : options_(std::move(options)), context_(std::move(context)) {}

  int rank() const override { return options_.rank; }
  int size() const override { return options_.size; }

  void AllReduce(const Tensor& data, Stream& stream) override {
    Queue(data, stream, [this](auto* elements, int64_t count) {
      SumEverywhere(elements, count);
    });
  }

  void ReduceScatter(const Tensor& data, Stream& stream) override {
    Queue(data, stream, [this](auto* elements, int64_t count) {
      SumOwnPart(elements, count / size());
    });
  }

  void AllGather(const Tensor& data, Stream& stream) override {
    Queue(data, stream, [this](auto* elements, int64_t count) {
      gloo::AllgatherOptions gather(context_);
      gather.setOutput(elements, count);
      gloo::allgather(gather);
    });
  }

  void AllToAll(const PeerTransfers& transfers, Stream& stream) override {
    stream.Call([this, transfers] {
      ++collectives_entered;
      CopyToSelf(transfers);
      return Catching([&] { SendAndReceive(transfers); });
    });
  }

 private:
  static constexpr int64_t kSegmentBytes = 1 << 20;

  template <typename Collective>
  void Queue(const Tensor& data, Stream& stream, Collective collective) {
    if (size() == 1) return;
    stream.Call([data, collective] {
      ++collectives_entered;
      return Catching([&] {
        if (SizeOf(data.dtype) == 8)
          return collective(data.As<double>(), data.size());
        if (SizeOf(data.dtype) == 4)
          return collective(data.As<float>(), data.size());
        return collective(data.As<uint16_t>(), data.size());
      });
    });
  }

  template <typename T>
  void SumEverywhere(T* elements, int64_t count) {
    using Algorithm = gloo::AllreduceOptions::Algorithm;
    gloo::AllreduceOptions sum(context_);
    sum.setAlgorithm(options_.algorithm == AllReduceAlgorithm::kTree
                         ? Algorithm::BCUBE
                         : Algorithm::RING);
    sum.setOutput(elements, count);
    sum.setReduceFunction(&AddArrays<T>);
    gloo::allreduce(sum);
  }

  // A ring, written here because Gloo's only reduce-scatter binds its buffers
  // when it is made. Each part travels once round, ending at its owner.
  template <typename T>
  void SumOwnPart(T* elements, int64_t part_size) {
    constexpr int64_t kSegment = kSegmentBytes / sizeof(T);
    const auto behind = [&](int ranks) {
      return (rank() + size() - ranks) % size();
    };
    const auto source =
        context_->createUnboundBuffer(elements, part_size * size() * sizeof(T));
    const auto inbox =
        context_->createUnboundBuffer(inbox_.data(), kSegmentBytes);
    for (int hop = 1; hop < size(); ++hop) {
      for (int64_t first = 0; first < part_size; first += kSegment) {
        const int64_t count = std::min(kSegment, part_size - first);
        inbox->recv(behind(1), /*slot=*/0, 0, count * sizeof(T));
        source->send(behind(size() - 1), /*slot=*/0,
                     (behind(hop) * part_size + first) * sizeof(T),
                     count * sizeof(T));
        inbox->waitRecv();
        T* sum = elements + behind(hop + 1) * part_size + first;
        AddArrays<T>(sum, sum, inbox_.data(), count);
        source->waitSend();
      }
    }
  }

  void CopyToSelf(const PeerTransfers& transfers) const {
    auto receive = transfers.receives.begin();
    for (const auto& [peer, data] : transfers.sends) {
      if (peer != rank()) continue;
      receive = std::ranges::find(receive, transfers.receives.end(), peer,
                                  &PeerTensor::peer);
      std::memcpy(receive++->data.data, data.data, data.bytes());
    }
  }

  // All start before any is awaited, so full sockets cannot block two ranks.
  void SendAndReceive(const PeerTransfers& transfers) {
    std::vector<std::unique_ptr<gloo::transport::UnboundBuffer>> in;
    std::vector<std::unique_ptr<gloo::transport::UnboundBuffer>> out;
    for (const auto& [peer, data] : transfers.receives) {
      if (peer == rank()) continue;
      in.push_back(context_->createUnboundBuffer(data.data, data.bytes()));
      in.back()->recv(peer, /*slot=*/0);
    }
    for (const auto& [peer, data] : transfers.sends) {
      if (peer == rank()) continue;
      out.push_back(context_->createUnboundBuffer(data.data, data.bytes()));
      out.back()->send(peer, /*slot=*/0);
    }
    for (const auto& buffer : in) buffer->waitRecv();
    for (const auto& buffer : out) buffer->waitSend();
  }

  GangOptions options_;
  std::shared_ptr<gloo::Context> context_;
  std::vector<std::byte> inbox_{kSegmentBytes};
};

}  // namespace

int64_t GlooCollectivesEntered() { return collectives_entered; }

absl::StatusOr<std::unique_ptr<Communicator>> ConnectGloo(
    const GangOptions& options, Rendezvous& rendezvous) {
  if (options.size == 1)
    return std::make_unique<GlooCommunicator>(options, nullptr);
  RETURN_IF_ERROR(CheckGangAddresses(
      options, HostPort{options.address}.IsLoopback(), rendezvous));
  ASSIGN_OR_RETURN(SocketMesh mesh, SocketMesh::Connect(options, rendezvous));
  return std::make_unique<GlooCommunicator>(
      options, GlooContextOver(std::move(mesh), options));
}

}  // namespace lockstep
