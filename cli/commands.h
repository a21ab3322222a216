// The subcommands, once their arguments are parsed. INVALID_ARGUMENT means that
// the command line or the job file is wrong, and any other error that the job
// or the request failed.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "base/status.h"
#include "proto/endpoint.h"
#include "server/cluster/policy.h"

namespace lockstep::cli {

inline constexpr const char* kDefaultCoordinator = "127.0.0.1:7420";

struct JobArguments {
  std::string file;
  std::vector<std::string> overrides;
};

struct ClientArguments {
  absl::StatusOr<Endpoint> LoadEndpoint() const {
    return Endpoint::Load(coordinator, ca_file, token_file);
  }

  std::string coordinator = kDefaultCoordinator;
  std::string ca_file;
  std::string token_file;
  std::string id;  // A job's, or a node's name.
  int64_t after_cursor = 0;
  bool json = false;
};

struct SubmitArguments {
  std::string request_id;
  bool validate_only = false;
  std::string after;
  bool upload = false;
};

struct DownloadArguments {
  std::string to;
  bool adapter = false;
  bool best = false;
  int step = 0;  // 0 for the job's result.
};

struct ListArguments {
  std::vector<std::string> states;
  std::string name;
  std::string sweep;
  int page_size = 0;  // 0 for all.
  std::string page_token;
};

struct CoordinatorArguments {
  std::string state_dir;
  std::string listen = kDefaultCoordinator;
  bool insecure = false;
  std::string credentials;
  std::vector<std::string> allowed_paths;
  std::vector<std::string> allowed_groups;
  std::string policy_file;
  std::string storage;  // Empty for the state folder.
  double lease_seconds = Policy().lease.count();
  double hang_seconds = Policy().hang.count();
  double move_stragglers_seconds = 0;  // 0 for never.
};

struct CredentialsArguments {
  std::string folder;
  std::vector<std::string> hosts;
  std::optional<std::string> add_user;
  std::optional<std::string> remove_user;
  bool admin = false;
  bool reader = false;
};

struct AgentArguments {
  std::string name;
  std::string advertise_address;
  std::vector<std::string> allowed_groups;
  std::string device = "auto";
  int cpu_slots = 0;  // 0 for one a core.
  int stop_grace_seconds = 300;
  int gpu_power_limit_watts = 0;  // 0 leaves it as it is.
};

struct MonitorArguments {
  std::string listen;  // Empty for no HTTP server.
  std::string token_file;
  std::string log_format = "text";
  std::vector<std::string> prices;
};

struct TraceArguments {
  int steps = 3;
  std::string output;
};

struct StepArguments {
  std::string file;
  int step = 0;
  std::vector<std::string> figures;  // Each is NAME=NUMBER.
};

struct PlanArguments {
  std::string gpu;
  double tflops = 0;
  double link_gbps = 0;
};

struct ModelArguments {
  std::string model_dir;
  int step = 0;  // 0 for the newest.
  bool best = false;
  std::string base;
  std::string tokenizer;
  std::string chat_template;
  std::string precision = "fp32";
  std::string device = "auto";
  int threads = 0;  // 0 for all cores.
};

struct EvalArguments {
  std::vector<std::string> files;
  int sequence_length = 0;
  std::string dtype;
  std::vector<std::string> fields;  // Each is PART=KEY.
  bool pairs = false;
  std::string reference;
};

struct SampleArguments {
  std::optional<std::string> prompt;
  std::string system;
  int context = 4096;
  int max_tokens = 100;
  double temperature = 0.8;
  int top_k = 40;
  uint64_t seed = 1;
  bool chat = false;
};

struct TokenizeArguments {
  std::string tokenizer;
  std::vector<std::string> files;
  std::string output;
  std::string text_field;
};

struct DoctorArguments {
  std::string device = "auto";
  // If not, it is no fault that none answers at the default address.
  bool coordinator_named = false;
};

// For an error in what the user pointed at, as against how they asked.
inline absl::Status AsFailure(const absl::Status& status) {
  return absl::IsInvalidArgument(status)
             ? absl::FailedPreconditionError(status.message())
             : status;
}

absl::Status Run(const JobArguments& job, const MonitorArguments& monitor,
                 bool json);
absl::Status ServeCoordinator(const CoordinatorArguments& arguments,
                              const MonitorArguments& monitor);
absl::Status ServeAgent(const ClientArguments& client,
                        const AgentArguments& arguments,
                        const MonitorArguments& monitor);
absl::Status ChangeCredentials(const CredentialsArguments& arguments);

absl::Status Submit(const ClientArguments& client, const JobArguments& job,
                    const SubmitArguments& arguments);
// Each of `axes` is KEY=VALUE,VALUE...
absl::Status Sweep(const ClientArguments& client, const JobArguments& job,
                   const SubmitArguments& arguments,
                   const std::vector<std::string>& axes);
// Each of `runs` is a job's id, a sweep's, or an output folder.
absl::Status Compare(const ClientArguments& client,
                     const std::vector<std::string>& runs);
absl::Status Download(const ClientArguments& client,
                      const DownloadArguments& arguments);
absl::Status ShowUsage(const ClientArguments& arguments);
absl::Status ShowChanges(const ClientArguments& arguments);
absl::Status ListJobs(const ClientArguments& client,
                      const ListArguments& arguments);
absl::Status ListNodes(const ClientArguments& arguments, bool all);
absl::Status Drain(const ClientArguments& arguments, bool undo);
absl::Status ShowStatus(const ClientArguments& arguments);
absl::Status Watch(const ClientArguments& arguments);
absl::Status ShowLogs(const ClientArguments& arguments, bool follow);
// For these two, each of `ids` is a job's or a sweep's.
absl::Status Wait(const ClientArguments& client,
                  const std::vector<std::string>& ids);
absl::Status Step(const ClientArguments& client,
                  const StepArguments& arguments);
absl::Status Cancel(const ClientArguments& client,
                    const std::vector<std::string>& ids);
absl::Status Pause(const ClientArguments& arguments);
absl::Status Resume(const ClientArguments& arguments);
absl::Status Delete(const ClientArguments& arguments);
absl::Status Move(const ClientArguments& arguments, const std::string& node);
absl::Status Diagnose(const ClientArguments& arguments);
absl::Status Trace(const ClientArguments& client,
                   const TraceArguments& arguments);

absl::Status Plan(const JobArguments& job, const PlanArguments& options,
                  bool json);
// `rollouts` is a file of them for a policy job, or empty.
absl::Status Preview(const JobArguments& job, int examples,
                     const std::string& rollouts);
absl::Status Tokenize(const TokenizeArguments& arguments);

absl::Status Eval(const ModelArguments& model, const EvalArguments& arguments,
                  bool json);
absl::Status Export(const ModelArguments& model, const std::string& to);
absl::Status Sample(const ModelArguments& model,
                    const SampleArguments& arguments);
absl::Status SelfTest(const std::string& device, const std::string& only);
absl::Status Doctor(const ClientArguments& client,
                    const DoctorArguments& arguments);

}  // namespace lockstep::cli
