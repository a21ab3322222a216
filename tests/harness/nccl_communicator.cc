#include "tests/harness/nccl_communicator.h"

#include <nccl.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <cstring>
#include <fstream>
#include <functional>
#include <map>
#include <set>
#include <utility>

#include "base/environment.h"
#include "tests/harness/nccl_collective.h"
#include "tests/harness/nccl_transfers.h"
#include "tests/harness/process_state.h"
#include "tests/harness/split_text.h"

namespace lockstep::harness {
namespace {

constexpr char kIdPrefix[] = "lockstep-nccl-";
constexpr unsigned kConfigMagic = 0xCAFEBEEF;

struct Communicator {
  std::shared_ptr<NcclRank> self = std::make_shared<NcclRank>();
  NcclAlgorithms algorithms{};
  bool blocking = true;
  bool clustered = false;
  bool finalized = false;
  bool has_run = false;
  // A socket that shows that this rank still uses its node's proxies, and the
  // addresses of the other such ranks' sockets.
  int proxy_use = -1;
  std::vector<std::string> node_peers;
  // The rest of a call that returned ncclInProgress. Each poll runs it, until
  // it returns something else.
  std::function<ncclResult_t()> unfinished_call;
};

using CommunicatorPtr = std::shared_ptr<Communicator>;

struct NcclTables {
  std::map<ncclComm_t, CommunicatorPtr> communicators;
  uintptr_t last_handle = 0;
  // The sockets of the ids made here, which show that they are still good.
  std::map<std::string, int> roots;
};

NcclTables& Nccl() {
  static auto* tables = new NcclTables;
  return *tables;
}

template <typename Body>
ncclResult_t NcclCall(Body body, const char* name = __builtin_FUNCTION()) {
  const std::lock_guard lock(StateMutex());
  this_thread.call = name;
  return body();
}

template <typename Body>
ncclResult_t NcclCallOn(ncclComm_t handle, Body body,
                        const char* name = __builtin_FUNCTION()) {
  return NcclCall(
      [&] {
        const auto found = Nccl().communicators.find(handle);
        if (found == Nccl().communicators.end()) {
          return Refuse(ncclInvalidArgument,
                        "the communicator was destroyed or never made");
        }
        // The copy keeps it alive if another thread aborts it meanwhile.
        return body(*CommunicatorPtr(found->second));
      },
      name);
}

ncclResult_t PollCommunicator(Communicator& comm) {
  if (comm.unfinished_call) {
    const ncclResult_t result = comm.unfinished_call();
    if (result == ncclInProgress) return result;
    comm.unfinished_call = nullptr;
    if (result != ncclSuccess) comm.self->async_error = result;
  }
  return comm.self->async_error;
}

// A non-blocking call does nothing at all until it is polled.
ncclResult_t BeginCall(Communicator& comm, std::function<ncclResult_t()> call) {
  comm.unfinished_call = std::move(call);
  if (!comm.blocking) return ncclInProgress;
  ncclResult_t result = ncclInProgress;
  while ((result = PollCommunicator(comm)) == ncclInProgress) PauseUnlocked();
  return result;
}

ncclResult_t CheckIdle(const Communicator& comm) {
  if (!comm.unfinished_call) return comm.self->async_error;
  return Refuse(ncclInvalidArgument,
                "the previous call is in progress: poll ncclCommGetAsyncError "
                "until it succeeds");
}

// NCCL waits for those graphs to go, which the thread that has them cannot do.
ncclResult_t CheckNoGraphs(const NcclRank& self) {
  while (self.graph_token.use_count() > 1 &&
         self.owner != std::this_thread::get_id())
    PauseUnlocked();

  if (self.graph_token.use_count() == 1) return ncclSuccess;
  return Refuse(ncclInvalidUsage,
                "this would block until every graph that captured the "
                "communicator is destroyed: destroy those first");
}

// The environment outranks NCCL_CONF_FILE, which stands for every nccl.conf.
std::string NcclParameter(const std::string& name) {
  if (const char* value = std::getenv(name.c_str())) return value;
  std::ifstream file(Variable({"NCCL_CONF_FILE"}));
  for (std::string line; std::getline(file, line);) {
    if (line.starts_with(name + "=")) return line.substr(name.size() + 1);
  }
  return "";
}

// What each rank tells the others.
struct Greeting {
  static Greeting Parse(const std::string& text) {
    const std::vector<std::string> words = SplitText(text, '\n');
    return {std::stoi(words[0]), words[1], words[2], words[3], words[4] == "1"};
  }
  std::string Text() const {
    return Printed("%d\n%s\n%s\n%s\n%d", rank_count, uuid.c_str(),
                   machine.c_str(), host_id.c_str(), on_loopback ? 1 : 0);
  }

  int rank_count;
  std::string uuid;
  std::string machine;
  std::string host_id;  // Whom NCCL takes for its node.
  bool on_loopback;
};

Greeting GreetingOf(const NcclRank& self) {
  const std::string machine = "machine " + State().machine.host;
  const std::string host_id = NcclParameter("NCCL_HOSTID");
  return {self.rank_count, State().gpus[self.device].uuid, machine,
          host_id.empty() ? machine : host_id,
          NcclParameter("NCCL_SOCKET_IFNAME") == "=lo"};
}

ncclResult_t CheckGreetings(const std::vector<Greeting>& greetings) {
  std::set<std::string> gpus;
  for (const Greeting& greeting : greetings) {
    if (greeting.rank_count != std::ssize(greetings))
      return Refuse(ncclInvalidUsage, "the ranks disagree on their number");
    if (!gpus.insert(greeting.host_id + greeting.uuid).second)
      return Refuse(ncclInvalidUsage, "two ranks are on one GPU");
    if (greeting.on_loopback &&
        std::ranges::count(greetings, greeting.machine, &Greeting::machine) <
            greeting.rank_count)
      return Refuse(ncclRemoteError,
                    "connect to 127.0.0.1 returned Connection refused");
  }
  return ncclSuccess;
}

// In NCCL's own words.
ncclResult_t CheckMachine(int rank) {
  const std::string fault = Variable({"LOCKSTEP_HARNESS_NCCL_FAULT"});
  if (fault == Printed("shm:%d", rank))
    return Refuse(ncclSystemError,
                  "Error while creating shared memory segment /dev/shm/nccl-x, "
                  "error: No space left on device (28)");
  if (fault == Printed("registration:%d", rank))
    return Refuse(
        ncclSystemError,
        "Call to ibv_reg_mr_iova2 failed with error Cannot allocate memory");
  return ncclSuccess;
}

// Rings follow the links between the GPUs, for which their UUIDs stand here.
void LearnTopology(Communicator& comm, const std::string& id,
                   const std::vector<Greeting>& greetings) {
  NcclRank& self = *comm.self;
  for (int rank = 0; rank < self.rank_count; ++rank) {
    self.ring.push_back(rank);
    if (rank != self.rank &&
        greetings[rank].host_id == greetings[self.rank].host_id)
      comm.node_peers.push_back(PeerMesh::RankAddress(id, rank) + "-proxy");
  }
  std::ranges::stable_sort(self.ring, {},
                           [&](int rank) { return greetings[rank].uuid; });
}

void LeaveProxies(Communicator& comm) {
  if (comm.proxy_use >= 0) close(std::exchange(comm.proxy_use, -1));
}

// A rank's proxy thread ends only once the node's other ranks have let go of
// it.
void AwaitNodePeers(Communicator& comm) {
  LeaveProxies(comm);
  for (const std::string& address : std::exchange(comm.node_peers, {})) {
    int probe = -1;
    while ((probe = ListenAt(address)) < 0) PauseUnlocked();
    close(probe);
  }
}

ncclResult_t JoinMesh(NcclRank& self, const std::string& id) {
  const int root = ConnectTo(id);
  if (root < 0) {
    return Refuse(ncclSystemError,
                  "the id was used before, or its maker is gone");
  }
  close(root);
  const int listener = ListenAt(PeerMesh::RankAddress(id, self.rank));
  if (listener < 0) return Refuse(ncclInvalidUsage, "the rank is taken");
  self.mesh =
      std::make_unique<PeerMesh>(id, self.rank, self.rank_count, listener);
  return ncclSuccess;
}

std::function<ncclResult_t()> Initialization(Communicator& comm,
                                             const std::string& id) {
  NcclRank& self = *comm.self;
  const std::string greeting = GreetingOf(self).Text();
  comm.proxy_use = ListenAt(PeerMesh::RankAddress(id, self.rank) + "-proxy");
  // Peers hear from this rank even if it never polls, as with a real thread.
  const ncclResult_t joined = JoinMesh(self, id);
  if (joined == ncclSuccess) self.mesh->SendToAll(greeting);
  return [&comm, &self, id, greeting, joined] {
    HARNESS_TRY(joined);
    if (!self.mesh->Flushed()) return ncclInProgress;
    auto greetings = self.mesh->ReceiveFromAll();
    if (!greetings) {
      if (self.mesh->LostPeer() < 0) return ncclInProgress;
      return Refuse(ncclRemoteError, "a peer left during initialisation");
    }
    if (const auto root = Nccl().roots.extract(id)) close(root.mapped());
    (*greetings)[self.rank] = greeting;
    std::vector<Greeting> all;
    for (const std::string& text : *greetings)
      all.push_back(Greeting::Parse(text));
    HARNESS_TRY(CheckGreetings(all));
    LearnTopology(comm, id, all);
    HARNESS_TRY(CheckMachine(self.rank));
    return ParseAlgorithms(NcclParameter("NCCL_ALGO"), comm.algorithms);
  };
}

ncclResult_t ReadBlocking(const ncclConfig_t* config, bool& blocking) {
  if (config != nullptr && config->magic != kConfigMagic) {
    return Refuse(ncclInvalidArgument,
                  "the config lacks NCCL_CONFIG_INITIALIZER");
  }
  const int asked =
      config == nullptr ? NCCL_CONFIG_UNDEF_INT : config->blocking;
  if (asked != 0 && asked != 1 && asked != NCCL_CONFIG_UNDEF_INT) {
    return Refuse(ncclInvalidArgument, "config.blocking must be 0 or 1");
  }
  const std::string forced = Variable({"NCCL_COMM_BLOCKING"});
  blocking = forced == "1" || (forced != "0" && asked != 0);
  return ncclSuccess;
}

// From sm_90, unless the environment or else the config asks for none.
bool LaunchesClusters(const ncclConfig_t* config) {
  const std::string forced = NcclParameter("NCCL_CGA_CLUSTER_SIZE");
  return State().machine.major >= 9 &&
         (forced.empty() ? config == nullptr || config->cgaClusterSize != 0
                         : forced != "0");
}

// Runs this rank's collectives to their end, unless they fail.
ncclResult_t DrainCollectives(const NcclRank& self) {
  if (self.finished != self.queued) RunUntil(AddNodeAfterEverything());
  HARNESS_TRY(self.async_error);
  if (State().sticky_error != cudaSuccess) return ncclUnhandledCudaError;
  return self.finished == self.queued ? ncclSuccess : ncclInProgress;
}

// The real call blocks on live graphs and on the node's other ranks, even if
// the communicator is non-blocking. Its own collectives end at once, but the
// others learn nothing meanwhile.
ncclResult_t RemoveCommunicator(ncclComm_t handle, Communicator& comm) {
  comm.unfinished_call = nullptr;
  const std::unique_ptr<PeerMesh> mesh = std::move(comm.self->mesh);
  comm.self->async_error = ncclInternalError;  // For a thread still inside.
  Nccl().communicators.erase(handle);
  const ncclResult_t graphs = CheckNoGraphs(*comm.self);
  graphs == ncclSuccess ? AwaitNodePeers(comm) : LeaveProxies(comm);
  return graphs;
}

// Makes a call's work, given whether it is being captured.
using MakeWork = std::function<Work(bool)>;

ncclResult_t SubmitCall(const MakeWork& make_work, const NcclRank& self,
                        cudaStream_t stream) {
  StreamFacts facts;
  if (CheckUsable() != cudaSuccess ||
      InspectStream(stream, facts) != cudaSuccess) {
    return ncclUnhandledCudaError;
  }
  if (facts.device != self.device) {
    return Refuse(ncclUnhandledCudaError, "the stream is on another device");
  }
  ++State().calls.collectives;
  Submit(stream, make_work(facts.capturing));
  return ncclSuccess;
}

ncclResult_t LaunchCall(Communicator& comm, const MakeWork& make_work,
                        cudaStream_t stream) {
  if (comm.clustered) ++State().calls.collectives_in_clusters;
  // The first one connects to the peers, so it is never immediate.
  const bool first = !std::exchange(comm.has_run, true);
  int64_t polls = comm.blocking ? 0 : State().random.Between(first, 2);
  if (polls == 0)
    return comm.self->async_error = SubmitCall(make_work, *comm.self, stream);
  return BeginCall(comm,
                   [make_work, self = comm.self, stream, polls]() mutable {
                     if (--polls > 0) return ncclInProgress;
                     return SubmitCall(make_work, *self, stream);
                   });
}

// This thread's calls since ncclGroupStart.
struct OpenGroup {
  int depth = 0;
  ncclResult_t error = ncclSuccess;
  ncclComm_t handle = nullptr;
  cudaStream_t stream = nullptr;
  std::vector<NcclTransfer> transfers;
};
thread_local OpenGroup open_group;

ncclResult_t AddToGroup(const NcclTransfer& transfer, ncclComm_t handle,
                        cudaStream_t stream, Communicator& comm) {
  HARNESS_TRY(CheckIdle(comm));
  if (comm.finalized) return Refuse(ncclInvalidUsage, "it is finalized");
  HARNESS_TRY(CheckTransfer(transfer, *comm.self));
  if (!open_group.transfers.empty() &&
      (open_group.handle != handle || open_group.stream != stream))
    return Refuse(
        ncclInvalidUsage,
        "a group of several communicators or streams is not emulated");
  open_group.handle = handle;
  open_group.stream = stream;
  open_group.transfers.push_back(transfer);
  return ncclSuccess;
}

ncclResult_t EndGroup() {
  if (--open_group.depth > 0) return ncclSuccess;
  const OpenGroup group = std::exchange(open_group, {});
  if (group.error != ncclSuccess || group.transfers.empty()) return group.error;
  return NcclCallOn(group.handle, [&](Communicator& comm) {
    HARNESS_TRY(CheckTransferGroup(group.transfers));
    return LaunchCall(comm,
                      std::bind_front(TransferWork, group.transfers, comm.self),
                      group.stream);
  });
}

// Outside a group, it is one of its own.
ncclResult_t CallTransfer(const NcclTransfer& transfer, ncclComm_t handle,
                          cudaStream_t stream,
                          const char* name = __builtin_FUNCTION()) {
  ++open_group.depth;
  const ncclResult_t added = NcclCallOn(
      handle, std::bind_front(AddToGroup, transfer, handle, stream), name);
  if (added != ncclSuccess) open_group.error = added;
  const ncclResult_t ended = EndGroup();
  return added != ncclSuccess ? added : ended;
}

ncclResult_t CallCollective(Collective collective, ncclComm_t handle,
                            cudaStream_t stream,
                            const char* name = __builtin_FUNCTION()) {
  return NcclCallOn(
      handle,
      [&](Communicator& comm) {
        HARNESS_TRY(CheckIdle(comm));
        if (comm.finalized) return Refuse(ncclInvalidUsage, "it is finalized");
        if (open_group.depth > 0)
          return Refuse(ncclInvalidUsage, "in a group, it is not emulated");
        HARNESS_TRY(CheckCollective(collective, *comm.self));
        if (collective.count == 0) return ncclSuccess;
        collective.algorithm = comm.algorithms[collective.function];
        if (collective.algorithm == NcclAlgorithm::kNone &&
            comm.self->rank_count > 1) {
          return comm.self->async_error =
                     Refuse(ncclInvalidUsage,
                            "NCCL_ALGO leaves this function no algorithm");
        }
        return LaunchCall(
            comm, std::bind_front(CollectiveWork, collective, comm.self),
            stream);
      },
      name);
}

}  // namespace

void DropCommunicators() {
  for (const auto& [handle, comm] : Nccl().communicators) {
    comm->self->mesh = nullptr;
    LeaveProxies(*comm);
  }
  Nccl().communicators.clear();
  for (const auto& [id, root] : Nccl().roots) close(root);
  Nccl().roots.clear();
}

// NOLINTBEGIN(readability-identifier-naming)
extern "C" {

ncclResult_t ncclGetVersion(int* version) {
  if (version == nullptr) return ncclInvalidArgument;
  *version = NCCL_VERSION_CODE;
  return ncclSuccess;
}

const char* ncclGetErrorString(ncclResult_t result) {
  switch (result) {
    case ncclSuccess:
      return "no error";
    case ncclUnhandledCudaError:
      return "unhandled cuda error";
    case ncclSystemError:
      return "unhandled system error";
    case ncclInternalError:
      return "internal error";
    case ncclInvalidArgument:
      return "invalid argument";
    case ncclInvalidUsage:
      return "invalid usage";
    case ncclRemoteError:
      return "a remote process or the network failed";
    case ncclInProgress:
      return "in progress";
    default:
      return "unknown result code";
  }
}

const char* ncclGetLastError(ncclComm_t /*comm*/) {
  thread_local std::string text;
  text = LastErrorText();
  return text.c_str();
}

ncclResult_t ncclGetUniqueId(ncclUniqueId* uniqueId) {
  return NcclCall([&] {
    if (uniqueId == nullptr)
      return Refuse(ncclInvalidArgument, "a null result");
    const std::string id =
        Printed("%s%d-%ld", kIdPrefix, getpid(),
                std::chrono::steady_clock::now().time_since_epoch().count());
    const int root = ListenAt(id);
    if (root < 0) return Refuse(ncclSystemError, "cannot listen");
    Nccl().roots[id] = root;
    // The name follows a zero byte, so an id passed as a C string is lost.
    *uniqueId = {};
    id.copy(uniqueId->internal + 1, sizeof(uniqueId->internal) - 2);
    return ncclSuccess;
  });
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t* comm, int nranks,
                                    ncclUniqueId commId, int rank,
                                    ncclConfig_t* config) {
  return NcclCall([&] {
    if (CheckUsable() != cudaSuccess || CheckUnsafeCall() != cudaSuccess) {
      return ncclUnhandledCudaError;
    }
    commId.internal[sizeof(commId.internal) - 1] = '\0';
    const std::string id = commId.internal + 1;
    if (comm == nullptr || rank < 0 || rank >= nranks ||
        !id.starts_with(kIdPrefix)) {
      return Refuse(ncclInvalidArgument,
                    "a null result, a bad rank or a bad id");
    }
    const auto made = std::make_shared<Communicator>();
    HARNESS_TRY(ReadBlocking(config, made->blocking));
    made->clustered = LaunchesClusters(config);
    made->self->rank = rank;
    made->self->rank_count = nranks;
    made->self->device = this_thread.device;
    // NOLINTNEXTLINE(performance-no-int-to-ptr)
    *comm = reinterpret_cast<ncclComm_t>(++Nccl().last_handle);
    Nccl().communicators[*comm] = made;
    return BeginCall(*made, Initialization(*made, id));
  });
}

ncclResult_t ncclCommInitRank(ncclComm_t* comm, int nranks, ncclUniqueId commId,
                              int rank) {
  return ncclCommInitRankConfig(comm, nranks, commId, rank, nullptr);
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t* asyncError) {
  return NcclCallOn(comm, [&](Communicator& found) {
    *asyncError = PollCommunicator(found);
    return ncclSuccess;
  });
}

ncclResult_t ncclCommCount(ncclComm_t comm, int* count) {
  return NcclCallOn(comm, [&](Communicator& found) {
    HARNESS_TRY(CheckIdle(found));
    *count = found.self->rank_count;
    return ncclSuccess;
  });
}

ncclResult_t ncclCommUserRank(ncclComm_t comm, int* rank) {
  return NcclCallOn(comm, [&](Communicator& found) {
    HARNESS_TRY(CheckIdle(found));
    *rank = found.self->rank;
    return ncclSuccess;
  });
}

ncclResult_t ncclCommFinalize(ncclComm_t comm) {
  return NcclCallOn(comm, [&](Communicator& found) {
    HARNESS_TRY(CheckIdle(found));
    HARNESS_TRY(CheckNoGraphs(*found.self));
    if (std::exchange(found.finalized, true)) {
      return Refuse(ncclInvalidArgument, "it is already finalized");
    }
    // It is local: it waits for no other rank.
    return BeginCall(found, [&found] {
      const ncclResult_t result = DrainCollectives(*found.self);
      if (result == ncclSuccess) LeaveProxies(found);
      return result;
    });
  });
}

ncclResult_t ncclCommDestroy(ncclComm_t comm) {
  if (comm == nullptr) return ncclSuccess;
  return NcclCallOn(comm, [&](Communicator& found) {
    HARNESS_TRY(CheckIdle(found));
    HARNESS_TRY(CheckNoGraphs(*found.self));
    found.blocking = true;
    HARNESS_TRY(BeginCall(
        found, [self = found.self] { return DrainCollectives(*self); }));
    return RemoveCommunicator(comm, found);
  });
}

ncclResult_t ncclCommAbort(ncclComm_t comm) {
  if (comm == nullptr) return ncclSuccess;
  return NcclCallOn(comm, [&](Communicator& found) {
    return RemoveCommunicator(comm, found);
  });
}

ncclResult_t ncclAllReduce(const void* sendbuff, void* recvbuff, size_t count,
                           ncclDataType_t datatype, ncclRedOp_t op,
                           ncclComm_t comm, cudaStream_t stream) {
  return CallCollective({kAllReduce, sendbuff, recvbuff, count, datatype, op},
                        comm, stream);
}

ncclResult_t ncclReduceScatter(const void* sendbuff, void* recvbuff,
                               size_t recvcount, ncclDataType_t datatype,
                               ncclRedOp_t op, ncclComm_t comm,
                               cudaStream_t stream) {
  return CallCollective(
      {kReduceScatter, sendbuff, recvbuff, recvcount, datatype, op}, comm,
      stream);
}

ncclResult_t ncclAllGather(const void* sendbuff, void* recvbuff,
                           size_t sendcount, ncclDataType_t datatype,
                           ncclComm_t comm, cudaStream_t stream) {
  return CallCollective({kAllGather, sendbuff, recvbuff, sendcount, datatype},
                        comm, stream);
}

ncclResult_t ncclSend(const void* sendbuff, size_t count,
                      ncclDataType_t datatype, int peer, ncclComm_t comm,
                      cudaStream_t stream) {
  return CallTransfer({/*sends=*/true, sendbuff, count, datatype, peer}, comm,
                      stream);
}

ncclResult_t ncclRecv(void* recvbuff, size_t count, ncclDataType_t datatype,
                      int peer, ncclComm_t comm, cudaStream_t stream) {
  return CallTransfer({/*sends=*/false, recvbuff, count, datatype, peer}, comm,
                      stream);
}

ncclResult_t ncclGroupStart() {
  ++open_group.depth;
  return ncclSuccess;
}

ncclResult_t ncclGroupEnd() {
  if (open_group.depth > 0) return EndGroup();
  return NcclCall([] { return Refuse(ncclInvalidUsage, "no group is open"); });
}

}  // extern "C"
// NOLINTEND(readability-identifier-naming)

}  // namespace lockstep::harness
