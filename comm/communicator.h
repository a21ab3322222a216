#pragma once

#include <chrono>
#include <functional>
#include <string>
#include <vector>

#include "base/status.h"
#include "kernels/device.h"

namespace lockstep {

// A dense tensor that goes to one rank, or comes from it. It is not empty.
struct PeerTensor {
  int peer = 0;
  Tensor data;
};

// A rank's side of an all-to-all. Its n-th send to a peer, which may be itself,
// has as many bytes as that peer's n-th receive from it.
struct PeerTransfers {
  std::vector<PeerTensor> sends;
  std::vector<PeerTensor> receives;  // They overlap nothing.
};

// Collectives among the ranks of a job, in place, on dense tensors. Each is
// queued on a stream like an op. All ranks must queue the same ones in the same
// order, and each rank all of them on one stream.
// Errors: the stream fails with UNAVAILABLE if a peer is lost or stalls, and
// the data is then undefined.
class Communicator {
 public:
  virtual ~Communicator() = default;

  virtual int rank() const = 0;
  virtual int size() const = 0;

  // Every rank gets the same sum, bit for bit. FP64, FP32 or BF16.
  virtual void AllReduce(const Tensor& data, Stream& stream) = 0;

  // The next two cut `data` into size() equal parts, of which rank r owns part
  // r.

  // The rank's own part gets the sum; the others are left undefined.
  virtual void ReduceScatter(const Tensor& data, Stream& stream) = 0;

  // Every part gets its owner's value.
  virtual void AllGather(const Tensor& data, Stream& stream) = 0;

  // Only the ranks that are named take part, each at the same place among its
  // collectives.
  virtual void AllToAll(const PeerTransfers& transfers, Stream& stream) = 0;
};

// Where a gang shards within groups: a rank's own group, and the ranks that
// hold the same shard in each of the groups.
struct ShardGroups {
  Communicator* group = nullptr;
  Communicator* replicas = nullptr;
};

enum class AllReduceAlgorithm : uint8_t {
  kRing,
  kTree,
  kAuto,  // The library's own choice.
};

struct GangOptions {
  int rank = 0;
  int size = 1;
  // This machine's address or name, as the other ranks reach it.
  std::string address = "127.0.0.1";
  AllReduceAlgorithm algorithm = AllReduceAlgorithm::kRing;
  // Whether collectives run beside computation, and so must share the device.
  bool overlapped = false;
  // Long enough for one rank to wait while another loads or exports a model.
  std::chrono::milliseconds timeout = std::chrono::minutes(30);
  // Asked often while a rank waits for the others. Once it says yes, the wait
  // is aborted and fails as if a peer were lost.
  std::function<bool()> abandoned = [] { return false; };
};

// A table of small values that all the ranks of a job share, for meeting.
class Rendezvous {
 public:
  virtual ~Rendezvous() = default;

  virtual absl::Status Put(const std::string& key,
                           const std::string& value) = 0;

  // Waits until some rank has put the key.
  virtual absl::StatusOr<std::string> Get(const std::string& key) = 0;
};

}  // namespace lockstep
