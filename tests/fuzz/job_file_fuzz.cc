// The input is tried as a job file, and as a config.json. Whatever is accepted
// must be plannable.
#include "config/resolve.h"
#include "fit/fit.h"
#include "model/hf_config.h"
#include "tests/fuzz/scratch_file.h"

namespace lockstep {
namespace {

void Plan(v1::JobSpec spec, const std::string& model_dir) {
  // The input chooses no file to read and no server to ask.
  spec.mutable_model()->clear_hub();
  spec.mutable_model()->set_path(model_dir);
  spec.set_output_dir("/unused");
  auto resolution = ResolveJob(spec, ResolveFor::kPlanning);
  if (!resolution.ok()) return;
  const v1::Plan plan = FitJob(resolution->job, CpuNode(int64_t{1} << 62, 1));
  if (!(plan.bytes_per_worker() > 0 && plan.flops_per_step() > 0))
    Crash("The plan overflowed.");
}

}  // namespace
}  // namespace lockstep

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  const std::string_view input(reinterpret_cast<const char*>(data), size);
  if (const auto file =
          lockstep::JobFile::Read(lockstep::ScratchFile("job.yaml", input), {});
      file.ok()) {
    lockstep::Plan(file->spec(), "");
  }
  lockstep::v1::JobSpec spec;
  spec.mutable_data()->add_train();
  spec.mutable_training()->set_steps(1);
  lockstep::Plan(spec, lockstep::ParentFolder(
                           lockstep::ScratchFile("config.json", input)));
  return 0;
}
