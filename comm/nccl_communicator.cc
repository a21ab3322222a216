#include "comm/nccl_communicator.h"

#include <ifaddrs.h>
#include <nccl.h>
#include <netdb.h>

#include <array>
#include <condition_variable>
#include <cstdlib>
#include <cstring>
#include <future>
#include <thread>

#include "absl/strings/match.h"
#include "base/environment.h"
#include "base/nccl_settings.h"
#include "comm/gang_addresses.h"

namespace lockstep {
namespace {

// The first that reads NCCL_ALGO for one collective at a time.
constexpr int kLeastNcclVersion = NCCL_VERSION(2, 24, 0);

// Empty if no interface has that numeric address.
std::string InterfaceWith(const std::string& address) {
  ifaddrs* all = nullptr;
  if (getifaddrs(&all) != 0) return "";
  std::string name;
  for (const ifaddrs* entry = all; entry != nullptr; entry = entry->ifa_next) {
    std::array<char, NI_MAXHOST> text{};
    if (entry->ifa_addr != nullptr &&
        getnameinfo(
            entry->ifa_addr,
            entry->ifa_addr->sa_family == AF_INET ? sizeof(sockaddr_in)
                                                  : sizeof(sockaddr_in6),
            text.data(), text.size(), nullptr, 0, NI_NUMERICHOST) == 0 &&
        address == text.data()) {
      name = entry->ifa_name;
    }
  }
  freeifaddrs(all);
  return name;
}

absl::Status NcclStatus(ncclResult_t result) {
  if (result == ncclSuccess || result == ncclInProgress)
    return absl::OkStatus();
  const std::string detail = fmt::format("{:.500}", ncclGetLastError(nullptr));
  const std::string what =
      fmt::format("NCCL failed: {}. {}", ncclGetErrorString(result), detail);
  constexpr const char* kAdvice = "Set NCCL_DEBUG=INFO on the agents for more.";
  // A dead peer is a remote error, except at a few of NCCL's sockets.
  const bool at_socket = absl::StrContains(detail, "connect to") ||
                         absl::StrContains(detail, "Connect to") ||
                         absl::StrContains(detail, "data over socket");
  if (result == ncclRemoteError || (result == ncclSystemError && at_socket))
    return Error(absl::StatusCode::kUnavailable,
                 "Lost contact with another worker. {} {}", what, kAdvice);
  return Error(absl::StatusCode::kInternal, "{} {}{}", what,
               result == ncclSystemError
                   ? "The usual causes are on this node: a full /dev/shm, or a "
                     "limit on locked memory. `lockstep doctor` checks both. "
                   : "",
               kAdvice);
}

// ncclCommDestroy and ncclCommAbort wait for the node's other ranks, which may
// never leave. So they run on a thread that can be left behind.
void LeaveWithinLimit(int ordinal, std::function<void()> leave) {
  constexpr std::chrono::seconds kPatience(2);
  std::packaged_task<void()> task([ordinal, leave = std::move(leave)] {
    cudaSetDevice(ordinal);
    leave();
  });
  const std::future<void> left = task.get_future();
  std::thread(std::move(task)).detach();
  left.wait_for(kPatience);
}

ncclResult_t AsyncResultOf(ncclComm_t communicator) {
  ncclResult_t result = ncclSuccess;
  const ncclResult_t asked = ncclCommGetAsyncError(communicator, &result);
  return asked == ncclSuccess ? result : asked;
}

ncclDataType_t NcclTypeOf(DType dtype) {
  if (dtype == DType::kF64) return ncclFloat64;
  if (dtype == DType::kBF16) return ncclBfloat16;
  return dtype == DType::kF16 ? ncclFloat16 : ncclFloat32;
}

absl::StatusOr<ncclUniqueId> ShareUniqueId(int rank, Rendezvous& rendezvous) {
  ncclUniqueId id{};
  if (rank == 0) {
    RETURN_IF_ERROR(NcclStatus(ncclGetUniqueId(&id)));
    RETURN_IF_ERROR(rendezvous.Put("nccl/id", {id.internal, sizeof(id)}));
    return id;
  }
  ASSIGN_OR_RETURN(const std::string bytes, rendezvous.Get("nccl/id"));
  if (bytes.size() != sizeof(id))
    return absl::InternalError("Rank 0 sent an NCCL id of the wrong size.");
  std::memcpy(&id, bytes.data(), sizeof(id));
  return id;
}

// It is non-blocking, as NCCL requires of one that may be aborted.
class NcclCommunicator final : public Communicator {
 public:
  NcclCommunicator(cuda::CudaDevice& device, GangOptions options)
      : ordinal_(device.ordinal()),
        health_(device.health()),
        options_(std::move(options)) {}

  ~NcclCommunicator() override {
    watchdog_ = {};
    if (communicator_ == nullptr) return;
    LeaveWithinLimit(
        ordinal_, [communicator = communicator_, healthy = health_.ok()] {
          ncclResult_t result =
              healthy ? ncclCommFinalize(communicator) : ncclInternalError;
          for (; result == ncclInProgress; result = AsyncResultOf(communicator))
            std::this_thread::sleep_for(std::chrono::milliseconds(1));
          result == ncclSuccess ? ncclCommDestroy(communicator)
                                : ncclCommAbort(communicator);
        });
  }

  absl::Status Join(const ncclUniqueId& id, int multiprocessors) {
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    config.blocking = 0;
    if (options_.overlapped) {
      // No more than the step's kernels leave free.
      config.maxCTAs = multiprocessors;
      // Those can lie anywhere, and a cluster of blocks needs its own in one
      // GPC. It could have to wait for a persistent kernel to end.
      config.cgaClusterSize = 0;
    }
    const ncclResult_t result =
        ncclCommInitRankConfig(&communicator_, size(), id, rank(), &config);
    RETURN_IF_ERROR(NcclStatus(result));
    watchdog_ =
        std::jthread([this](const std::stop_token& stop) { Watch(stop); });
    Complete([&] { return result; });
    return health_.status();
  }

  int rank() const override { return options_.rank; }
  int size() const override { return options_.size; }

  void AllReduce(const Tensor& data, Stream& stream) override {
    Complete([&] {
      return ncclAllReduce(data.data, data.data, data.size(),
                           NcclTypeOf(data.dtype), ncclSum, communicator_,
                           Native(stream));
    });
  }

  void ReduceScatter(const Tensor& data, Stream& stream) override {
    Complete([&] {
      return ncclReduceScatter(data.data, OwnPart(data), data.size() / size(),
                               NcclTypeOf(data.dtype), ncclSum, communicator_,
                               Native(stream));
    });
  }

  void AllGather(const Tensor& data, Stream& stream) override {
    Complete([&] {
      return ncclAllGather(OwnPart(data), data.data, data.size() / size(),
                           NcclTypeOf(data.dtype), communicator_,
                           Native(stream));
    });
  }

  // ncclAlltoAll would need equal parts, and NCCL 2.28. A call that fails
  // inside a group is reported by its end.
  void AllToAll(const PeerTransfers& transfers, Stream& stream) override {
    Complete([&] {
      ncclGroupStart();
      for (const auto& [peer, data] : transfers.sends)
        ncclSend(data.data, data.bytes(), ncclUint8, peer, communicator_,
                 Native(stream));
      for (const auto& [peer, data] : transfers.receives)
        ncclRecv(data.data, data.bytes(), ncclUint8, peer, communicator_,
                 Native(stream));
      return ncclGroupEnd();
    });
  }

 private:
  static cudaStream_t Native(Stream& stream) {
    return static_cast<cuda::CudaStream&>(stream).native();
  }

  std::byte* OwnPart(const Tensor& data) const {
    return data.data + data.bytes() / size() * rank();
  }

  // Until a call has stopped being in progress its kernel is not on the stream,
  // and an event recorded meanwhile would come before it.
  template <typename Call>
  void Complete(const Call& call) {
    bool called = false;
    health_
        .Await([&] {
          const std::lock_guard lock(mutex_);
          if (communicator_ == nullptr) return true;
          const ncclResult_t result = std::exchange(called, true)
                                          ? AsyncResultOf(communicator_)
                                          : call();
          health_.Update(NcclStatus(result));
          return result != ncclInProgress;
        })
        .IgnoreError();
  }

  absl::Status Trouble() const {
    if (options_.abandoned())
      return absl::UnavailableError("The attempt was given up.");
    if (health_.Waited() > options_.timeout) {
      return Error(absl::StatusCode::kUnavailable,
                   "Lost contact with another worker: nothing ended for {} ms.",
                   options_.timeout.count());
    }
    return NcclStatus(AsyncResultOf(communicator_));
  }

  // The abort is made here, since the main thread may be inside CUDA, behind a
  // collective that will never end.
  void Watch(const std::stop_token& stop) {
    cudaSetDevice(ordinal_);
    std::condition_variable_any never;
    std::unique_lock lock(mutex_);
    while (health_.Update(Trouble())) {
      never.wait_for(lock, stop, std::chrono::milliseconds(20),
                     [] { return false; });
      if (stop.stop_requested()) return;
    }
    ncclComm_t doomed = std::exchange(communicator_, nullptr);
    lock.unlock();
    LeaveWithinLimit(ordinal_, [doomed] { ncclCommAbort(doomed); });
  }

  const int ordinal_;
  cuda::Health& health_;
  const GangOptions options_;
  std::mutex mutex_;  // One thread at a time may be inside NCCL.
  ncclComm_t communicator_ = nullptr;  // Null once aborted.
  std::jthread watchdog_;
};

}  // namespace

void ConfigureNccl(const GangOptions& options) {
  const NcclSettings given = ReadNcclSettings();
  // Our own value in the environment would outrank the site's nccl.conf.
  const auto set_unless_given = [&](const char* name,
                                    const std::string& value) {
    setenv(name, (given.contains(name) ? given.at(name).value : value).c_str(),
           1);
  };
  // Both collectives that add are bound, or NCCL could take NVLS for one. Only
  // all-reduce has a tree, and NCCL would not fall back for the others.
  if (options.algorithm != AllReduceAlgorithm::kAuto)
    set_unless_given("NCCL_ALGO", options.algorithm == AllReduceAlgorithm::kTree
                                      ? "allreduce:tree;reducescatter:ring"
                                      : "allreduce:ring;reducescatter:ring");
  // With GPUDirect RDMA, a small collective and then a large one on a buffer
  // that a graph registered can hang all ranks (NVIDIA/nccl#2389).
  set_unless_given("NCCL_GRAPH_REGISTER", "0");
  // From 2.24, it would describe the gang to any user, on localhost:28028.
  set_unless_given("NCCL_RAS_ENABLE", "0");
  // Left alone, NCCL listens on an interface of its own choosing.
  const std::string interface = InterfaceWith(options.address);
  if (!interface.empty())
    set_unless_given("NCCL_SOCKET_IFNAME", "=" + interface);
}

absl::StatusOr<std::unique_ptr<Communicator>> ConnectNccl(
    cuda::CudaDevice& device, const GangOptions& options,
    Rendezvous& rendezvous) {
  int version = 0;
  RETURN_IF_ERROR(NcclStatus(ncclGetVersion(&version)));
  if (version < kLeastNcclVersion) {
    return FailedPrecondition(
        "NCCL is version {}.{}, but Lockstep needs 2.24 or newer. Upgrade it, "
        "or put a newer one first in LD_LIBRARY_PATH.",
        version / 10000, version / 100 % 100);
  }
  const std::string interfaces = Variable({"NCCL_SOCKET_IFNAME"});
  RETURN_IF_ERROR(CheckGangAddresses(
      options, interfaces == "=lo" || interfaces == "lo", rendezvous));
  ASSIGN_OR_RETURN(const ncclUniqueId id,
                   ShareUniqueId(options.rank, rendezvous));
  auto communicator = std::make_unique<NcclCommunicator>(device, options);
  RETURN_IF_ERROR(communicator->Join(id, device.collective_multiprocessors()));
  return communicator;
}

}  // namespace lockstep
