#include "cli/slurm/step_credentials.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <vector>

#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"
#include "base/checksum.h"
#include "base/durable_file.h"
#include "base/machine.h"
#include "base/network.h"

namespace lockstep::cli {
namespace {

// Three lines: this header, the coordinator's address, and the job's checksum.
constexpr const char* kInvitation = "coordinator";
constexpr const char* kInvitationHeader = "lockstep-slurm 1";

std::string ChecksumOfJob(const JobFile& job) {
  // Unlike the wire format, the text sorts maps.
  return Checksum().Add(job.spec().DebugString()).Hex();
}

// NFS may remember for a minute that a name was missing, but lists afresh.
absl::StatusOr<bool> IsListed(const std::string& path) {
  ASSIGN_OR_RETURN(const auto names, ListFolder(ParentFolder(path)));
  return std::ranges::binary_search(names, FileName(path));
}

std::string ShellWord(const std::string& text) {
  return "'" + absl::StrReplaceAll(text, {{"'", "'\\''"}}) + "'";
}

}  // namespace

StepCredentials::StepCredentials(const SlurmStep& step)
    : path_(AbsolutePath(".lockstep-slurm-" + step.id)) {}

StepCredentials::~StepCredentials() {
  if (removes_folder_) RemoveRecursively(path_).IgnoreError();
}

absl::StatusOr<std::unique_ptr<StepCredentials>> StepCredentials::Create(
    const SlurmStep& step) {
  std::unique_ptr<StepCredentials> made(new StepCredentials(step));
  if (mkdir(made->path_.c_str(), 0700) != 0) {
    return FailedPrecondition(
        "Cannot create {}: {}. Start srun in a folder of yours that all the "
        "nodes share.",
        made->path_, std::generic_category().message(errno));
  }
  made->removes_folder_ = true;
  RETURN_IF_ERROR(made->Open());
  RETURN_IF_ERROR(CreateCredentials(made->PathOf("."), {HostName()}));
  return made;
}

absl::StatusOr<std::unique_ptr<StepCredentials>> StepCredentials::Await(
    const SlurmStep& step, const JobFile& job) {
  std::unique_ptr<StepCredentials> found(new StepCredentials(step));
  const std::string advice = fmt::format(
      "{} cannot see {}, where the first task leaves its address. Start srun "
      "in a folder that all the nodes share.",
      step.node_name, found->path_);
  RETURN_IF_ERROR(
      AwaitOtherTasks([&] { return IsListed(found->path_); }, advice));
  RETURN_IF_ERROR(found->Open());
  const std::string path = found->PathOf(kInvitation);
  RETURN_IF_ERROR(AwaitOtherTasks([&] { return IsListed(path); }, advice));
  ASSIGN_OR_RETURN(const std::string text, ReadFile(path, 1 << 12));
  const std::vector<std::string> lines =
      absl::StrSplit(text, '\n', absl::SkipEmpty());
  if (lines.size() != 3 || lines[0] != kInvitationHeader ||
      lines[2] != ChecksumOfJob(job)) {
    return InvalidArgument(
        "The task on {} has another job or another version of Lockstep than "
        "the first task. All tasks of one srun train one job; start separate "
        "jobs with `srun --nodes=1` each.",
        step.node_name);
  }
  found->address_ = lines[1];
  return found;
}

absl::Status StepCredentials::Open() {
  ASSIGN_OR_RETURN(folder_,
                   OpenFile(path_, O_RDONLY | O_DIRECTORY | O_NOFOLLOW));
  struct stat facts {};
  if (fstat(folder_.get(), &facts) == 0 && facts.st_uid == geteuid() &&
      (facts.st_mode & (S_IRWXG | S_IRWXO)) == 0)
    return absl::OkStatus();
  return FailedPrecondition(
      "{} is open to another user, who could steer the job. Start srun in a "
      "folder of yours, on a file system that keeps permissions.",
      path_);
}

std::string StepCredentials::PathOf(std::string_view name) const {
  return fmt::format("/proc/self/fd/{}/{}", folder_.get(), name);
}

absl::StatusOr<Credentials> StepCredentials::ForServer() const {
  return Credentials::Load(PathOf("."));
}

absl::Status StepCredentials::Publish(int port, const JobFile& job) {
  address_ = HostPort{.host = HostName(), .port = port}.ToString();
  return WriteFileDurably(PathOf(kInvitation),
                          fmt::format("{}\n{}\n{}\n", kInvitationHeader,
                                      address_, ChecksumOfJob(job)));
}

absl::StatusOr<Endpoint> StepCredentials::ForClient() const {
  return Endpoint::Load(address_, PathOf("ca.pem"), PathOf("submitter.token"));
}

absl::StatusOr<Endpoint> StepCredentials::ForAgent() const {
  return Endpoint::Load(address_, PathOf("ca.pem"), PathOf("agent.token"));
}

std::string StepCredentials::ClientVariables() const {
  return fmt::format(
      "LOCKSTEP_COORDINATOR={} LOCKSTEP_CA_FILE={} LOCKSTEP_TOKEN_FILE={}",
      address_, ShellWord(JoinPath(path_, "ca.pem")),
      ShellWord(JoinPath(path_, "submitter.token")));
}

}  // namespace lockstep::cli
