#include "cli/local_devices.h"

#include <algorithm>
#include <map>

#include "base/machine.h"
#include "base/units.h"
#include "cli/terminal.h"
#include "config/resolve.h"
#include "proto/step_size.h"
#include "server/cluster/job_fit.h"

namespace lockstep::cli {
namespace {

// `setting` is where the user chose the device.
absl::StatusOr<GpuInventory> FindFor(v1::ResourcesSpec::Device device,
                                     std::string_view setting) {
  if (device == v1::ResourcesSpec::DEVICE_CPU) return GpuInventory{};
  GpuInventory gpus = FindGpus();
  if (!gpus.usable.empty()) return gpus;
  if (device == v1::ResourcesSpec::DEVICE_CUDA) {
    return FailedPrecondition("{} is cuda, but no GPU can be used. {}", setting,
                              gpus.problem);
  }
  if (gpus.broken) {
    return FailedPrecondition(
        "This machine has a GPU, but cannot use it. {} To use the CPU instead, "
        "set {} to cpu.",
        gpus.problem, setting);
  }
  if (gpus.too_old) PrintRemark(gpus.problem);
  return gpus;
}

}  // namespace

absl::StatusOr<GpuInventory> GpusFor(const std::string& device) {
  return FindFor(device == "cpu"    ? v1::ResourcesSpec::DEVICE_CPU
                 : device == "cuda" ? v1::ResourcesSpec::DEVICE_CUDA
                                    : v1::ResourcesSpec::DEVICE_AUTO,
                 "--device");
}

absl::StatusOr<GpuInventory> GpusFor(const JobFile& file) {
  auto found = FindFor(file.spec().resources().device(), "resources.device");
  if (!found.ok())
    return file.Locate(absl::InvalidArgumentError(found.status().message()));
  if (!found->usable.empty() && !found->problem.empty())
    PrintRemark(found->problem);
  return found;
}

int MostOfOneModel(const std::vector<v1::Gpu>& gpus) {
  std::map<std::string, int> counts;
  int most = 0;
  for (const v1::Gpu& gpu : gpus) most = std::max(most, ++counts[gpu.model()]);
  return most;
}

absl::StatusOr<GpuInventory> ChooseGpus(JobFile& file) {
  ASSIGN_OR_RETURN(GpuInventory found, GpusFor(file));
  if (found.usable.empty()) return found;
  const int most = MostOfOneModel(found.usable);
  const v1::ResourcesSpec& resources = file.spec().resources();
  const v1::TrainingSpec& training = file.spec().training();
  if (!resources.has_workers()) {
    const int sequences = training.has_global_batch_size()
                              ? training.global_batch_size()
                              : kUsualGlobalBatchSize;
    const int degree = std::max(1, file.spec().tuning().context_parallel());
    file.SetWorkers(std::max({degree, resources.min_workers(),
                              std::min(most / degree, sequences) * degree}));
  }
  const int needed = LeastWorkers(file.spec());
  if (needed <= most) return found;
  return file.Locate(InvalidArgument(
      "resources.{} is {}, but this machine has {} of one model. Lower it, or "
      "set resources.device to cpu.",
      resources.has_min_workers() ? "min_workers" : "workers", needed,
      Plural(most, "GPU")));
}

absl::StatusOr<Hardware> LocalHardware(JobFile& file) {
  const v1::ResourcesSpec::Device device = file.spec().resources().device();
  const GpuInventory found =
      device == v1::ResourcesSpec::DEVICE_CPU ? GpuInventory() : FindGpus();
  if (!found.usable.empty()) {
    if (!file.spec().resources().has_workers())
      RETURN_IF_ERROR(ChooseGpus(file).status());
    return GpuNode(found.usable[0], static_cast<int>(found.usable.size()),
                   PhysicalMemoryBytes());
  }
  if (found.broken && device != v1::ResourcesSpec::DEVICE_CUDA)
    RETURN_IF_ERROR(ChooseGpus(file).status());
  if (device != v1::ResourcesSpec::DEVICE_CUDA)
    return CpuNode(PhysicalMemoryBytes(), kMaxWorkers);
  return file.Locate(
      InvalidArgument("resources.device is cuda. Name the GPU to plan for, "
                      "as in --gpu a100-80gb."));
}

}  // namespace lockstep::cli
