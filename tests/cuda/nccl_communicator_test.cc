// Our use of NCCL, on its stand-in, with each rank a process.
#include "comm/nccl_communicator.h"

#include <sched.h>
#include <sys/wait.h>
#include <unistd.h>

#include <atomic>

#include "base/environment.h"
#include "comm/gang_addresses.h"
#include "tests/cuda/emulated_gpu.h"
#include "tests/cuda/gpu_ranks.h"
#include "tests/support/files.h"

namespace lockstep {
namespace {

// Rank 1 stays alive but silent, from before it connects or from just after,
// until rank 0 has given up.
absl::Status WaitForASilentPeer(bool peer_connects, bool abandon) {
  return OnGpuRanks(
             2, 1,
             [&](cuda::CudaDevice& gpu, int rank,
                 Rendezvous& rendezvous) -> absl::StatusOr<Numbers> {
               GangOptions options{.rank = rank, .size = 2};
               if (rank == 1) {
                 if (!peer_connects)
                   RETURN_IF_ERROR(
                       CheckGangAddresses(options, false, rendezvous));
                 const auto nccl = peer_connects
                                       ? ConnectNccl(gpu, options, rendezvous)
                                       : nullptr;
                 RETURN_IF_ERROR(rendezvous.Get("gave up").status());
                 return Numbers();
               }
               std::atomic<bool> waiting = !peer_connects;
               options.abandoned = [&] { return abandon && waiting; };
               if (!abandon)
                 options.timeout = std::chrono::seconds(peer_connects ? 3 : 0);
               const auto nccl = ConnectNccl(gpu, options, rendezvous);
               absl::Status status = nccl.status();
               if (nccl.ok()) {
                 DeviceTensors tensors(gpu);
                 (*nccl)->AllReduce(tensors.New(DType::kF32, 1, 8),
                                    tensors.stream());
                 waiting = true;
                 status = tensors.stream().Synchronize();
               }
               RETURN_IF_ERROR(rendezvous.Put("gave up", ""));
               RETURN_IF_ERROR(status);
               return Numbers();
             })[0]
      .status();
}

TEST(Nccl, SetUpAndCollectivesCanBeAbandonedAndTimeOut) {
  for (const bool peer_connects : {false, true}) {
    EXPECT_TRUE(
        FailsWith(WaitForASilentPeer(peer_connects, true), {"given up"}));
    EXPECT_TRUE(
        FailsWith(WaitForASilentPeer(peer_connects, false), {"nothing ended"}));
  }
}

TEST(Nccl, ARankThatLeavesAloneDoesNotWaitForItsNode) {
  for (const bool failed : {false, true}) {
    const auto ranks = OnGpuRanks(
        2, 1, [&](cuda::CudaDevice& gpu, int rank, Rendezvous& rendezvous) {
          alarm(60);
          auto nccl =
              ValueOf(ConnectNccl(gpu, {.rank = rank, .size = 2}, rendezvous));
          if (rank == 0) {
            if (failed) gpu.health().Update(absl::InternalError("a fault"));
            nccl.reset();
            EXPECT_OK(rendezvous.Put("left", ""));
          }
          EXPECT_OK(rendezvous.Get("left"));
          return Numbers();
        });
    for (const auto& rank : ranks) EXPECT_OK(rank);
  }
}

TEST(Nccl, AMachineThatRefusesMemoryIsAtFaultAndHasNotLostItsPeer) {
  for (const char* fault : {"shm:1", "registration:1"}) {
    const ScopedVariable refused("LOCKSTEP_HARNESS_NCCL_FAULT", fault);
    const auto ranks = RunOnGpus(TinyGpuJob("gpt2", "resources {workers: 2}"));
    EXPECT_TRUE(absl::IsUnavailable(ranks[0].status())) << ranks[0].status();
    EXPECT_TRUE(absl::IsInternal(ranks[1].status())) << ranks[1].status();
    EXPECT_TRUE(FailsWith(ranks[1], {"/dev/shm", "locked memory"}));
  }
}

TEST(Nccl, CollectivesThatRunBesideKernelsNeedNoClusterOfMultiprocessors) {
  for (const bool overlapped : {false, true}) {
    const auto ranks = OnGpuRanks(
        2, 1, [&](cuda::CudaDevice& gpu, int rank, Rendezvous& rendezvous) {
          const auto nccl = ValueOf(ConnectNccl(
              gpu, {.rank = rank, .size = 2, .overlapped = overlapped},
              rendezvous));
          DeviceTensors tensors(gpu);
          nccl->AllReduce(tensors.New(DType::kF32, 1, 8), tensors.stream());
          EXPECT_OK(tensors.stream().Synchronize());
          return Numbers{
              static_cast<double>(harness::Calls().collectives_in_clusters)};
        });
    EXPECT_EQ(ValueOf(ranks[0]), Numbers{overlapped ? 0.0 : 1.0});
  }
}

// Our variables, as ConfigureNccl leaves them where nccl.conf holds `conf`.
class NcclVariables : public testing::Test {
 protected:
  std::string After(const GangOptions& options,
                    const std::string& conf = "") const {
    const ScopedVariable file("NCCL_CONF_FILE",
                              folder_.Write("nccl.conf", conf));
    ConfigureNccl(options);
    return Variable({"NCCL_ALGO"}) + " " + Variable({"NCCL_SOCKET_IFNAME"});
  }

  TempFolder folder_;
  ScopedVariable algorithm_{"NCCL_ALGO", std::nullopt};
  ScopedVariable registration_{"NCCL_GRAPH_REGISTER", std::nullopt};
  ScopedVariable status_port_{"NCCL_RAS_ENABLE", std::nullopt};
  ScopedVariable interface_{"NCCL_SOCKET_IFNAME", std::nullopt};
};

TEST_F(NcclVariables, AreTheJobsOwn) {
  EXPECT_EQ(After({.algorithm = AllReduceAlgorithm::kTree}),
            "allreduce:tree;reducescatter:ring =lo");
  EXPECT_OK(RunOnGpus(TinyGpuJob(
      "gpt2",
      "resources {workers: 2} tuning {sharding: SHARDING_OPTIMIZER}"))[0]);
}

TEST_F(NcclVariables, BindBothCollectivesThatAddToTheRing) {
  EXPECT_EQ(After({}), "allreduce:ring;reducescatter:ring =lo");
}

TEST_F(NcclVariables, KeepGraphsFromRegisteringBuffersUnlessAsked) {
  After({});
  EXPECT_EQ(Variable({"NCCL_GRAPH_REGISTER"}), "0");
  unsetenv("NCCL_GRAPH_REGISTER");
  After({}, "NCCL_GRAPH_REGISTER=1\n");
  EXPECT_EQ(Variable({"NCCL_GRAPH_REGISTER"}), "1");
}

TEST_F(NcclVariables, OpenNoStatusPort) {
  After({});
  EXPECT_EQ(Variable({"NCCL_RAS_ENABLE"}), "0");
}

TEST_F(NcclVariables, LeaveTheAlgorithmToNcclUnderAuto) {
  EXPECT_EQ(After({.algorithm = AllReduceAlgorithm::kAuto}), " =lo");
}

TEST_F(NcclVariables, GiveWayToTheEnvironmentAndThenToNcclConf) {
  setenv("NCCL_SOCKET_IFNAME", "ib", 1);
  EXPECT_EQ(After({}, "# Our site\nNCCL_ALGO=NVLS\nNCCL_SOCKET_IFNAME=eth\n"),
            "NVLS ib");
}

bool CanLeaveThisNetwork() {
  const pid_t child = fork();
  if (child == 0) _exit(unshare(CLONE_NEWUSER | CLONE_NEWNET) == 0 ? 0 : 1);
  int status = 1;
  waitpid(child, &status, 0);
  return status == 0;
}

TEST_F(NcclVariables, LoopbackIsRefusedInAGangOverSeveralMachines) {
  if (!CanLeaveThisNetwork())
    GTEST_SKIP() << "this system allows no user namespaces";
  const auto ranks =
      OnGpuRanks(2, 1,
                 [&](cuda::CudaDevice& gpu, int rank,
                     Rendezvous& rendezvous) -> absl::StatusOr<Numbers> {
                   const GangOptions options{
                       .rank = rank,
                       .size = 2,
                       .address = rank == 0 ? "127.0.0.1" : "10.0.0.2",
                       .timeout = std::chrono::seconds(3)};
                   After(options);
                   if (rank == 1) {
                     EXPECT_EQ(unshare(CLONE_NEWUSER | CLONE_NEWNET), 0);
                   }
                   const absl::Status status =
                       ConnectNccl(gpu, options, rendezvous).status();
                   // As the end of an attempt does, this frees the other rank.
                   if (rank == 0)
                     RETURN_IF_ERROR(rendezvous.Put("nccl/id", ""));
                   RETURN_IF_ERROR(status);
                   return Numbers();
                 });
  EXPECT_TRUE(absl::IsFailedPrecondition(ranks[0].status()))
      << ranks[0].status();
  EXPECT_TRUE(
      FailsWith(ranks[0], {"rank 0", "loopback", "--advertise-address"}));
}

}  // namespace
}  // namespace lockstep
