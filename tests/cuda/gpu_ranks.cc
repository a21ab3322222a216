#include "tests/cuda/gpu_ranks.h"

#include <sys/wait.h>
#include <unistd.h>

#include <thread>

#include "base/file.h"
#include "comm/gloo_communicator.h"
#include "comm/nccl_communicator.h"
#include "data/dataset.h"
#include "data/token_shard.h"
#include "kernels/reference/reference_device.h"
#include "tests/cuda/emulated_gpu.h"
#include "tests/worker/tiny_job.h"

namespace lockstep {
namespace {

class FolderRendezvous final : public Rendezvous {
 public:
  absl::Status Put(const std::string& key, const std::string& value) override {
    std::rename(folder_.Write(key + ".new", value).c_str(),
                folder_.Path(key).c_str());
    return absl::OkStatus();
  }

  absl::StatusOr<std::string> Get(const std::string& key) override {
    while (!Has(key)) std::this_thread::sleep_for(std::chrono::milliseconds(1));
    return Contents(folder_.Path(key));
  }

  bool Has(const std::string& key) const {
    return PathExists(folder_.Path(key));
  }

 private:
  TempFolder folder_;
};

// A status code, then the numbers or the message.
std::string Encode(const absl::StatusOr<Numbers>& result) {
  return static_cast<char>(result.status().code()) +
         (result.ok()
              ? std::string(reinterpret_cast<const char*>(result->data()),
                            result->size() * sizeof(double))
              : MessageOf(result.status()));
}

absl::StatusOr<Numbers> Decode(const std::string& bytes) {
  if (bytes[0] != 0)
    return absl::Status(static_cast<absl::StatusCode>(bytes[0]),
                        bytes.substr(1));
  Numbers numbers(bytes.size() / sizeof(double));
  bytes.copy(reinterpret_cast<char*>(numbers.data()), bytes.size(), 1);
  return numbers;
}

// Each step has prompts of other lengths. In the third, one is a whole
// sequence.
void MaskPrompts(const Workload& work, int rank, int step, Batch& batch) {
  const Range own = EvenPart(batch.global_sequences, work.workers, rank);
  for (int64_t i = 0; i < batch.global_sequences; ++i) {
    const int64_t prompt = step == 3 && i == 0
                               ? work.sequence_length
                               : (3 * step + 2 * i) % work.sequence_length;
    batch.trained_by_sequence[i] -= prompt;
    batch.trained_tokens -= prompt;
    if (i >= own.begin && i < own.end)
      std::fill_n(batch.data.targets + (i - own.begin) * work.sequence_length,
                  prompt, kNoTarget);
  }
}

}  // namespace

std::vector<absl::StatusOr<Numbers>> OnGpuRanks(
    int size, uint64_t seed,
    const std::function<absl::StatusOr<Numbers>(cuda::CudaDevice&, int rank,
                                                Rendezvous&)>& body) {
  FolderRendezvous rendezvous;
  std::vector<pid_t> children;
  std::fflush(nullptr);
  for (int rank = 0; rank < size; ++rank) {
    children.push_back(fork());
    if (children.back() != 0) continue;
    setenv("LOCKSTEP_HARNESS_MACHINE", fmt::format("gpus={}", size).c_str(), 1);
    auto result =
        body(*EmulatedGpu(seed * size + rank, rank), rank, rendezvous);
    if (testing::Test::HasFailure()) result = absl::UnknownError("see above");
    rendezvous.Put(std::to_string(rank), Encode(result)).IgnoreError();
    std::fflush(nullptr);
    _exit(0);
  }
  std::vector<absl::StatusOr<Numbers>> results;
  for (int rank = 0; rank < size; ++rank) {
    waitpid(children[rank], nullptr, 0);
    const std::string key = std::to_string(rank);
    results.push_back(rendezvous.Has(key) ? Decode(*rendezvous.Get(key))
                                          : absl::AbortedError("it died"));
  }
  return results;
}

v1::ResolvedJob TinyGpuJob(const std::string& family,
                           const std::string& changes) {
  v1::ResolvedJob job = TinyJob(
      family,
      "training {global_batch_size: 3 precision: PRECISION_FP32} " + changes);
  job.mutable_spec()->mutable_resources()->set_device(
      v1::ResourcesSpec::DEVICE_CUDA);
  return job;
}

absl::StatusOr<Numbers> RunShortJob(
    const v1::ResolvedJob& job, Device& device, Communicator& communicator,
    const std::function<void(int, const std::function<void()>&)>& around_step,
    Prompts prompts) {
  const Workload work = WorkloadOf(job.spec());
  const auto stream = std::make_shared<TokenStream>(
      std::vector{ValueOf(OpenTokenShard(job.train_files(0).paths(0))).tokens});
  const Dataset dataset({{.parts = {{.stream = stream, .total = 100}}}},
                        {.sequence_length = work.whole_length(),
                         .vocab_size = job.shape().vocab_size()});
  const int64_t tokens = work.batch_size * work.whole_length();
  ASSIGN_OR_RETURN(const Memory staging,
                   device.AllocateStaging(3 * tokens * sizeof(int32_t)));
  ASSIGN_OR_RETURN(
      const auto trainer,
      Trainer::Create(job, device, communicator, [] { return false; }));
  if (trainer->teacher() != nullptr)
    RETURN_IF_ERROR(trainer->teacher()->Load(RandomParameters(2)));
  RETURN_IF_ERROR(trainer->Load(RandomParameters(1), {}));
  Numbers numbers;
  for (int step = 1; step <= kShortJobSteps; ++step) {
    ASSIGN_OR_RETURN(
        Batch batch,
        dataset.ReadBatch(
            Range{0, step == 4 ? 1 : 3}.Shifted(3 * step),
            work.DataRankOf(communicator.rank()), work.data_ranks(),
            SequenceArrays::Over(reinterpret_cast<int32_t*>(staging.get()),
                                 tokens)));
    if (prompts != Prompts::kNone)
      MaskPrompts(work, communicator.rank(), step, batch);
    if (prompts == Prompts::kUntold) batch.trained_by_sequence.clear();
    absl::StatusOr<StepResult> result;
    const auto run = [&] { result = trainer->Step(batch, 2e-3 * step); };
    around_step ? around_step(step, run) : run();
    RETURN_IF_ERROR(result.status());
    numbers.insert(numbers.end(), {result->loss, result->grad_norm});
    if (step != 2 && step != kShortJobSteps) continue;
    ASSIGN_OR_RETURN(const StepTotals scored, trainer->Evaluate(batch));
    numbers.push_back(scored.loss_sum /
                      static_cast<double>(batch.trained_tokens));
  }
  RETURN_IF_ERROR(trainer->exchange().Barrier());
  return numbers;
}

std::vector<absl::StatusOr<Numbers>> OnNcclRanks(
    int size, uint64_t seed,
    const std::function<absl::StatusOr<Numbers>(Device&, Communicator&)>&
        body) {
  return OnGpuRanks(
      size, seed,
      [&](cuda::CudaDevice& gpu, int rank,
          Rendezvous& rendezvous) -> absl::StatusOr<Numbers> {
        ASSIGN_OR_RETURN(
            const auto nccl,
            ConnectNccl(gpu, {.rank = rank, .size = size}, rendezvous));
        return body(gpu, *nccl);
      });
}

std::vector<absl::StatusOr<Numbers>> RunOnGpus(const v1::ResolvedJob& job,
                                               uint64_t seed, Prompts prompts) {
  return OnNcclRanks(job.spec().resources().workers(), seed,
                     [&](Device& gpu, Communicator& nccl) {
                       return RunShortJob(job, gpu, nccl, {}, prompts);
                     });
}

std::vector<absl::StatusOr<Numbers>> RunOnGpusAsAGraph(
    const v1::ResolvedJob& job, uint64_t seed) {
  const auto check = [](int step, const std::function<void()>& run) {
    harness::ResetCalls();
    run();
    // The first may find FP8's scales, and the fourth is short.
    if (step == 1 || step == 4) return;
    const harness::CallCounts calls = harness::Calls();
    EXPECT_EQ(calls.polled_waits, 1);
    EXPECT_EQ(calls.graph_launches, 1);
    EXPECT_EQ(calls.host_synchronizations + calls.allocations +
                  calls.kernel_launches + calls.matmuls + calls.collectives,
              0);
  };
  return OnNcclRanks(job.spec().resources().workers(), seed,
                     [&](Device& gpu, Communicator& nccl) {
                       return RunShortJob(job, gpu, nccl, check);
                     });
}

Numbers RunOnReference(const std::string& family, Prompts prompts) {
  FolderRendezvous unused;
  return ValueOf(RunShortJob(
      TinyJob(family,
              "training {global_batch_size: 3 precision: PRECISION_FP32}"),
      *CreateReferenceDevice(), *ValueOf(ConnectGloo({}, unused)), {},
      prompts));
}

}  // namespace lockstep
