#include "comm/gloo_communicator.h"
#include "kernels/cpu/cpu_device.h"
#include "proto/worker_task.h"
#include "worker/backend.h"

namespace lockstep {
namespace {

class CpuBackend final : public Backend {
 public:
  explicit CpuBackend(const CpuOptions& options)
      : device_(CreateCpuDevice(options)) {}

  Device& device() override { return *device_; }

  absl::Status Prepare(const v1::ResolvedJob& /*job*/,
                       Preparation& /*preparation*/) override {
    return absl::OkStatus();
  }

  absl::StatusOr<std::unique_ptr<Communicator>> Connect(
      const GangOptions& options, Rendezvous& rendezvous) override {
    return ConnectGloo(options, rendezvous);
  }

 private:
  std::unique_ptr<Device> device_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<Backend>> OpenBackend(
    const internal::WorkerTask& task) {
  ASSIGN_OR_RETURN(const cpu::InstructionSet instruction_set,
                   cpu::InstructionSetFromEnvironment());
  return std::make_unique<CpuBackend>(CpuOptions{
      .threads = ThreadsOf(task), .instruction_set = instruction_set});
}

}  // namespace lockstep
