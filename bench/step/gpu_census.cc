// gpu-census MODEL SEQUENCES LENGTH [CHANGES [TRAINED_SHARE]]
// Counts one worker's step on an H100 without running it: each op's launches,
// bytes and bound, and its main kernel's registers and occupancy. Then it
// replays the kernels' schedules. The trainer, the launching code and the
// schedules are the real ones.
#include <cuda_occupancy.h>

#include <cstring>
#include <fstream>
#include <map>

#include "absl/strings/str_split.h"
#include "bench/step/attention_replay.h"
#include "bench/step/launch_recorder.h"
#include "bench/step/lone_step.h"
#include "bench/step/op_cost.h"
#include "bench/step/packed_positions.h"
#include "config/spec_fields.h"
#include "fit/fit.h"
#include "kernels/cuda/attention/kernels.h"
#include "kernels/cuda/matmul/grouped_kernels.h"
#include "kernels/cuda/matmul/hopper_matmul.h"
#include "kernels/op_check.h"
#include "kernels/unfused.h"
#include "plan/memory_plan.h"
#include "worker/engine/dry_run.h"

namespace lockstep {
namespace {

cudaOccDeviceProp H100() {
  cudaOccDeviceProp gpu;
  gpu.computeMajor = 9;
  gpu.maxThreadsPerBlock = 1024;
  gpu.maxThreadsPerMultiprocessor = 2048;
  gpu.regsPerBlock = gpu.regsPerMultiprocessor = 65536;
  gpu.warpSize = 32;
  gpu.sharedMemPerBlock = 48 << 10;
  gpu.sharedMemPerMultiprocessor = 228 << 10;
  gpu.sharedMemPerBlockOptin = 227 << 10;
  gpu.reservedSharedMemPerBlock = 1 << 10;
  gpu.numSms = 132;
  return gpu;
}

// Those that run on the Hopper matmul have a row of their own.
constexpr std::string_view kGatedMatMul = "MatMul, gated";

struct OpCensus {
  void Add(const OpCensus& row) {
    launches += row.launches;
    least.bytes += row.least.bytes;
    least.flops += row.least.flops;
    bound_seconds += row.bound_seconds;
  }

  OpCost least;
  double bound_seconds = 0;
  int64_t launches = 0;
  RecordedLaunch widest;
};

// Each kernel's busy share, with whole sequences and with packed documents.
class BusyShares {
 public:
  static constexpr int64_t kMeanDocuments[] = {0, 200, 400, 800};

  // One launch, whose schedule does not depend on the documents.
  void Add(const BlockLoads& launch) {
    for (const int64_t mean_document : kMeanDocuments)
      Add(launch, mean_document);
  }

  void Add(const BlockLoads& launch, int64_t mean_document) {
    Time& time = kernels_[launch.kernel][mean_document];
    time.busy += static_cast<double>(launch.Total());
    time.all += static_cast<double>(launch.Total()) / launch.BusyShare();
  }

  void Print() const {
    fmt::print("{:28}", "busy share, by mean document");
    for (const int64_t mean : kMeanDocuments)
      fmt::print("{:>8}", mean == 0 ? "whole" : std::to_string(mean));
    for (const auto& [kernel, times] : kernels_) {
      fmt::print("\n{:28}", kernel);
      for (const auto& [mean, time] : times)
        fmt::print("{:7.1f}%", 100 * time.busy / time.all);
    }
    fmt::print("\n");
  }

 private:
  // Summed over a step's launches.
  struct Time {
    double busy = 0;
    double all = 0;
  };

  std::map<std::string, std::map<int64_t, Time>> kernels_;
};

struct Census {
  BusyShares busy_shares;
  // Each launch has other documents.
  uint64_t attention_launches = 0;
  std::map<std::string_view, OpCensus> ops;
  int64_t copies = 0;
  int64_t copied_bytes = 0;
  int64_t host_calls = 0;
  int64_t host_waits = 0;
};

class CountingStream final : public DryRunStream {
 public:
  CountingStream(Census& census, Roofline roofline)
      : census_(census), roofline_(roofline) {}

  void Run(const Op& op) override {
    const auto* matmul = std::get_if<MatMul>(&op);
    const bool is_gated = matmul != nullptr && matmul->is_gated();
    if (is_gated && !cuda::HopperSupports(*matmul))
      return RunUnfused(*matmul, [this](const Op& plain) { Run(plain); });
    OpCensus& row = census_.ops[is_gated ? kGatedMatMul : NameOf(op)];
    const OpCost least = LeastWorkOf(op);
    ++row.least.calls;
    row.least.bytes += least.bytes;
    row.least.flops += least.flops;
    row.bound_seconds += roofline_.SecondsFor(least);
    std::visit([&](const auto& typed) { Launch(typed, row); }, op);
    for (const RecordedLaunch& launch : TakeLaunches()) {
      ++row.launches;
      // Not the small kernels that prepare for the main one, or sum its parts.
      const auto size = [](const RecordedLaunch& one) {
        return std::pair(one.shared_bytes, one.threads);
      };
      if (row.widest.kernel.empty() || size(launch) > size(row.widest) ||
          (launch.kernel == row.widest.kernel &&
           launch.blocks > row.widest.blocks))
        row.widest = launch;
    }
  }
  void Copy(const void* /*from*/, void* /*to*/, int64_t bytes) override {
    ++census_.copies;
    census_.copied_bytes += bytes;
  }
  void Call(std::function<absl::Status()> /*function*/) override {
    ++census_.host_calls;
  }
  absl::Status Synchronize() override {
    ++census_.host_waits;
    return absl::OkStatus();
  }

 private:
  template <typename Typed>
  void Launch(const Typed& op, OpCensus& row) {
    if constexpr (std::is_same_v<Typed, MatMul>) {
      if (cuda::HopperSupports(op)) {
        cuda::RunHopper(op, queue_);
        census_.busy_shares.Add(
            {"hopper matmul", cuda::HopperTilesByBlock(op, queue_)});
      } else {
        ++row.launches;  // cuBLASLt may make more.
      }
    } else if constexpr (requires { cuda::MmaSupports(op); }) {
      LaunchGrouped(op);
    } else if constexpr (requires { cuda::RunFlash(op, queue_); }) {
      if (cuda::FlashSupports(op)) {
        cuda::RunHopper(op, queue_);
        Replay(op);
      } else if (cuda::SuitsTensorCores(op)) {
        cuda::RunWide(op, queue_);
        Replay(op);
      } else {
        cuda::RunPlain(op, queue_);
      }
    } else {
      cuda::Run(op, queue_);
    }
  }

  // On the kernel that a job takes when it times none.
  template <typename Grouped>
  cudaError_t LaunchGrouped(const Grouped& op) {
    if (!cuda::MmaSupports(op)) return cuda::Run(op, queue_);
    if constexpr (std::is_same_v<Grouped, GroupedMatMul>) {
      if (cuda::HopperSupports(op) &&
          cuda::MmaTileSide(op) == cuda::kLargeMmaSide)
        return cuda::RunHopper(op, queue_);
    }
    return cuda::RunMma(op, queue_);
  }

  template <typename Attention>
  void Replay(const Attention& op) {
    const uint64_t seed = ++census_.attention_launches;
    for (const int64_t mean : BusyShares::kMeanDocuments) {
      for (const BlockLoads& launch : ReplayAttention(op, mean, seed, queue_))
        census_.busy_shares.Add(launch, mean);
    }
  }

  Census& census_;
  Roofline roofline_;
  std::vector<std::byte> scratch_{static_cast<size_t>(cuda::kScratchBytes)};
  cuda::Queue queue_{
      .scratch = scratch_.data(),
      .multiprocessors = H100().numSms,
      .max_shared_bytes = static_cast<int>(H100().sharedMemPerBlockOptin)};
};

// From ptxas's reports; 0 if this build has no code for sm_90.
int RegistersOf(const std::string& kernel) {
  const std::vector<std::string> objects =
      absl::StrSplit(LOCKSTEP_CUDA_OBJECTS, '|');
  for (const std::string& object : objects) {
    std::ifstream report(object + ".txt");
    bool found = false;
    for (std::string line; std::getline(report, line);) {
      found = found ||
              line.find("'" + kernel + "' for 'sm_90") != std::string::npos;
      const size_t used = line.find("Used ");
      if (found && used != std::string::npos)
        return std::stoi(line.substr(used + 5));
    }
  }
  return 0;
}

// Registers, the share of a multiprocessor's threads that fit, and how many
// times the grid fills the GPU.
std::string OccupancyOf(const RecordedLaunch& launch) {
  cudaOccFuncAttributes kernel;
  kernel.numRegs = RegistersOf(launch.kernel);
  if (kernel.numRegs == 0) return "";
  const cudaOccDeviceProp gpu = H100();
  kernel.maxThreadsPerBlock = gpu.maxThreadsPerBlock;
  kernel.shmemLimitConfig = FUNC_SHMEM_LIMIT_OPTIN;
  kernel.maxDynamicSharedSizeBytes = gpu.sharedMemPerBlockOptin;
  const cudaOccDeviceState state;
  cudaOccResult result{};
  cudaOccMaxActiveBlocksPerMultiprocessor(&result, &gpu, &kernel, &state,
                                          launch.threads, launch.shared_bytes);
  const double resident = result.activeBlocksPerMultiprocessor;
  return fmt::format(
      "{:11}{:10.0f}%{:7.1f}", kernel.numRegs,
      100 * resident * launch.threads / gpu.maxThreadsPerMultiprocessor,
      static_cast<double>(launch.blocks) / (resident * gpu.numSms));
}

void PrintCensus(const Census& census) {
  std::vector<std::pair<std::string_view, OpCensus>> rows(census.ops.begin(),
                                                          census.ops.end());
  std::ranges::sort(rows, {},
                    [](const auto& row) { return -row.second.bound_seconds; });
  OpCensus total;
  OpCensus others;
  for (const auto& [name, row] : rows) {
    total.Add(row);
    if (name.find("MatMul") == name.npos && name != "GroupedWeightGradient")
      others.Add(row);
  }
  rows.emplace_back("all but MatMul", others);
  rows.emplace_back("all", total);
  fmt::print("{:24}{:>9}{:>9}{:>9}{:>10}{:>11}{:>11}{:>7}\n", "op", "launches",
             "GB", "TFLOP", "bound ms", "registers", "occupancy", "waves");
  for (const auto& [name, row] : rows) {
    fmt::print("{:24}{:9}{:9.2f}{:9.2f}{:10.2f}{}\n", name, row.launches,
               row.least.bytes / 1e9, row.least.flops / 1e12,
               1e3 * row.bound_seconds, OccupancyOf(row.widest));
  }
  fmt::print("copies: {}, of {} bytes; host calls: {}; host waits: {}\n",
             census.copies, census.copied_bytes, census.host_calls,
             census.host_waits);
}

absl::Status CountStep(const std::vector<std::string>& arguments) {
  ASSIGN_OR_RETURN(LoneJob lone, JobFrom(arguments));
  v1::ResolvedJob& job = lone.job;
  ASSIGN_OR_RETURN(Hardware hardware, NamedGpu("h100-80gb"));
  job.mutable_spec()->mutable_resources()->set_workers(1);
  const v1::Plan plan = FitJob(job, hardware);
  if (!plan.fits()) return FailedPrecondition("{}", plan.advice());
  Census census;
  const Roofline roofline =
      NominalRoofline(hardware, WorkloadOf(job.spec()).compute);
  DryRunDevice device(
      [&] { return std::make_unique<CountingStream>(census, roofline); });
  // Taken as a second step starts, so that shutting down is not counted.
  Census first_step;
  RETURN_IF_ERROR(TimeSteps(lone, device, 2, /*load_weights=*/false, [&] {
                    first_step = std::exchange(census, {});
                  }).status());
  fmt::print(
      "{} tokens a step, in micro-batches of {} sequences, recompute: {}\n",
      plan.tokens_per_step(), plan.micro_batch_size(),
      SpellEnum(plan.recompute()));
  PrintCensus(first_step);
  first_step.busy_shares.Print();
  return absl::OkStatus();
}

}  // namespace
}  // namespace lockstep

int main(int argc, char** argv) {
  const absl::Status status = lockstep::CountStep({argv, argv + argc});
  if (!status.ok())
    fmt::print(stderr, "error: {}\n", lockstep::MessageOf(status));
  return status.ok() ? 0 : 1;
}
