#include "tests/harness/nccl_communicator.h"

#include <nccl.h>
#include <unistd.h>

#include <chrono>
#include <cstdio>
#include <cstring>
#include <functional>
#include <map>
#include <set>
#include <utility>

#include "base/environment.h"
#include "tests/harness/nccl_collective.h"
#include "tests/harness/process_state.h"

namespace lockstep::harness {
namespace {

constexpr char kIdPrefix[] = "lockstep-nccl-";
constexpr unsigned kConfigMagic = 0xCAFEBEEF;

struct Communicator {
  std::shared_ptr<NcclRank> self = std::make_shared<NcclRank>();
  NcclAlgorithms algorithms{};
  bool blocking = true;
  bool finalized = false;
  bool has_run = false;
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

// Each rank greets the others with "<rank count> <UUID>".
ncclResult_t CheckGreetings(const std::vector<std::string>& greetings) {
  const std::string count = std::to_string(greetings.size()) + " ";
  for (const std::string& greeting : greetings) {
    if (!greeting.starts_with(count)) {
      return Refuse(ncclInvalidUsage, "the ranks disagree on their number");
    }
  }
  if (std::set(greetings.begin(), greetings.end()).size() < greetings.size()) {
    return Refuse(ncclInvalidUsage, "two ranks are on one GPU");
  }
  return ncclSuccess;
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
  const std::string greeting =
      Printed("%d %s", self.rank_count, State().gpus[self.device].uuid.c_str());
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
    HARNESS_TRY(CheckGreetings(*greetings));
    return ParseAlgorithms(Variable({"NCCL_ALGO"}), comm.algorithms);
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

// Runs this rank's collectives to their end, unless they fail.
ncclResult_t DrainCollectives(const NcclRank& self) {
  if (self.finished != self.queued) RunUntil(AddNodeAfterEverything());
  HARNESS_TRY(self.async_error);
  if (State().sticky_error != cudaSuccess) return ncclUnhandledCudaError;
  return self.finished == self.queued ? ncclSuccess : ncclInProgress;
}

// The real call blocks on live graphs even if the communicator is non-blocking.
ncclResult_t RemoveCommunicator(ncclComm_t handle, Communicator& comm) {
  comm.unfinished_call = nullptr;
  comm.self->mesh = nullptr;
  comm.self->async_error = ncclInternalError;  // For a thread still inside.
  Nccl().communicators.erase(handle);
  return CheckNoGraphs(*comm.self);
}

ncclResult_t SubmitCollective(const Collective& collective,
                              const std::shared_ptr<NcclRank>& self,
                              cudaStream_t stream) {
  StreamFacts facts;
  if (CheckUsable() != cudaSuccess ||
      InspectStream(stream, facts) != cudaSuccess) {
    return ncclUnhandledCudaError;
  }
  if (facts.device != self->device) {
    return Refuse(ncclUnhandledCudaError, "the stream is on another device");
  }
  ++State().calls.collectives;
  Submit(stream, CollectiveWork(collective, self, facts.capturing));
  return ncclSuccess;
}

ncclResult_t CallCollective(Collective collective, ncclComm_t handle,
                            cudaStream_t stream,
                            const char* name = __builtin_FUNCTION()) {
  return NcclCallOn(
      handle,
      [&](Communicator& comm) {
        HARNESS_TRY(CheckIdle(comm));
        if (comm.finalized) return Refuse(ncclInvalidUsage, "it is finalized");
        HARNESS_TRY(CheckCollective(collective, *comm.self));
        if (collective.count == 0) return ncclSuccess;
        collective.algorithm = comm.algorithms[collective.function];
        if (collective.algorithm == NcclAlgorithm::kNone &&
            comm.self->rank_count > 1) {
          return comm.self->async_error =
                     Refuse(ncclInvalidUsage,
                            "NCCL_ALGO leaves this function no algorithm");
        }
        // The first one connects to the peers, so it is never immediate.
        const bool first = !std::exchange(comm.has_run, true);
        int64_t polls = comm.blocking ? 0 : State().random.Between(first, 2);
        if (polls == 0) {
          return comm.self->async_error =
                     SubmitCollective(collective, comm.self, stream);
        }
        return BeginCall(
            comm, [collective, self = comm.self, stream, polls]() mutable {
              if (--polls > 0) return ncclInProgress;
              return SubmitCollective(collective, self, stream);
            });
      },
      name);
}

}  // namespace

void DropCommunicators() {
  for (const auto& [handle, comm] : Nccl().communicators)
    comm->self->mesh = nullptr;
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
    return BeginCall(found,
                     [self = found.self] { return DrainCollectives(*self); });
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

}  // extern "C"
// NOLINTEND(readability-identifier-naming)

}  // namespace lockstep::harness
