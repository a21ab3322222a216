#include "server/tracking/mlflow_run.h"

#include <google/protobuf/util/time_util.h>
#include <unistd.h>

#include <algorithm>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_replace.h"
#include "base/allowed_paths.h"
#include "base/checksum.h"
#include "base/file.h"
#include "base/text.h"
#include "config/spec_fields.h"
#include "output/metrics_lines.h"
#include "output/output_record.h"

namespace lockstep {
namespace {

using google::protobuf::util::TimeUtil;

constexpr const char* kFolderTag = "lockstep.folder_id";
// Within the limits of every MLflow since 2.0.
constexpr size_t kMaxKeyBytes = 200;
constexpr size_t kMaxValueBytes = 490;
constexpr size_t kMostTextsAtOnce = 100;
constexpr size_t kMetricsAtOnce = 900;

// The end of `name`, in the characters that MLflow allows.
std::string MlflowKey(const std::string& name) {
  std::string key =
      name.substr(name.size() - std::min(name.size(), kMaxKeyBytes));
  std::ranges::replace_if(
      key,
      [](char c) { return !absl::ascii_isalnum(c) && c != '.' && c != '-'; },
      '_');
  return key;
}

std::string SourceIdOf(const std::string& source) {
  return Checksum().Add(source).Hex().substr(0, 8);
}

bool IsAsciiName(const std::string& name) {
  return std::ranges::all_of(name, absl::ascii_isascii);
}

// For one of `losses`. Where MlflowKey loses what tells sources apart, the key
// ends in the source's id, and a tag gives its name.
std::string SourceKey(const std::string& source, const Json& losses) {
  const std::string key = MlflowKey(source);
  int alike = 0;
  // Some of MLflow's databases ignore case.
  for (const auto& other : losses.items())
    alike += absl::EqualsIgnoreCase(MlflowKey(other.key()), key) ? 1 : 0;
  return IsAsciiName(source) && alike == 1 ? key
                                           : key + "-" + SourceIdOf(source);
}

std::string TextOf(const Json& value) {
  return value.is_string() ? value.get<std::string>() : "";
}

// Protobuf's JSON may put a 64-bit number in quotes.
int64_t WholeNumberOf(const Json& value) {
  return value.is_number() ? value.get<int64_t>()
                           : std::atoll(TextOf(value).c_str());
}

std::string MlflowStatusOf(const v1::Job& job) {
  if (job.state() == v1::Job::SUCCEEDED) return "FINISHED";
  if (job.state() == v1::Job::FAILED) return "FAILED";
  return job.state() == v1::Job::CANCELLED ? "KILLED" : "RUNNING";
}

}  // namespace

absl::StatusOr<MlflowRun> MlflowRun::Open(MlflowClient& client,
                                          const TrackedJob& tracked) {
  ASSIGN_OR_RETURN(const std::string experiment, client.FindExperiment());
  const std::string folder_id = MlflowKey(tracked.folder_id);
  ASSIGN_OR_RETURN(
      const Json found,
      client.Post("runs/search",
                  {{"experiment_ids", {experiment}},
                   {"filter",
                    fmt::format("tags.`{}` = '{}'", kFolderTag, folder_id)}}));
  if (const Json& runs = Member(found, "runs");
      runs.is_array() && !runs.empty())
    return MlflowRun(runs.back());
  ASSIGN_OR_RETURN(
      const Json made,
      client.Post(
          "runs/create",
          {{"experiment_id", experiment},
           {"run_name", tracked.job.name()},
           {"start_time",
            TimeUtil::TimestampToMilliseconds(tracked.job.start_time())},
           {"tags",
            Json::array({{{"key", kFolderTag}, {"value", folder_id}}})}}));
  return MlflowRun(Member(made, "run"));
}

MlflowRun::MlflowRun(const Json& run) {
  const Json& info = Member(run, "info");
  const Json& data = Member(run, "data");
  id_ = TextOf(Member(info, "run_id"));
  status_ = TextOf(Member(info, "status"));
  start_milliseconds_ = WholeNumberOf(Member(info, "start_time"));
  for (const Json& entry : Member(data, "params"))
    parameters_[TextOf(Member(entry, "key"))] = TextOf(Member(entry, "value"));
  for (const Json& entry : Member(data, "tags"))
    tags_[TextOf(Member(entry, "key"))] = TextOf(Member(entry, "value"));
  for (const Json& entry : Member(data, "metrics"))
    last_steps_[TextOf(Member(entry, "key"))] =
        WholeNumberOf(Member(entry, "step"));
}

absl::Status MlflowRun::Update(MlflowClient& client,
                               const TrackedJob& tracked) {
  const v1::Job& job = tracked.job;
  RETURN_IF_ERROR(SendSettings(client, job));
  RETURN_IF_ERROR(SendMetrics(client, tracked));
  if (std::exchange(status_, MlflowStatusOf(job)) == MlflowStatusOf(job))
    return absl::OkStatus();
  Json update = {{"run_id", id_}, {"status", status_}};
  if (job.has_end_time())
    update["end_time"] = TimeUtil::TimestampToMilliseconds(job.end_time());
  return client.Post("runs/update", update).status();
}

absl::Status MlflowRun::SendSettings(MlflowClient& client, const v1::Job& job) {
  Texts tags = {{"lockstep.job_id", job.id()},
                {"lockstep.output_dir", job.spec().output_dir()}};
  if (!job.owner().empty()) tags["mlflow.user"] = job.owner();
  if (!job.model_dir().empty()) tags["lockstep.model_dir"] = job.model_dir();
  if (job.best_step() > 0)
    tags["lockstep.best_step"] = std::to_string(job.best_step());
  for (const auto& entry : job.last_validated().validation_losses())
    tags["lockstep.source." + SourceIdOf(entry.first)] =
        Excerpt(entry.first, kMaxValueBytes);
  Json batch = Json::array();
  for (const auto& [spelled, whole] : Flatten(job.spec(), "")) {
    const std::string key =
        MlflowKey(absl::StrReplaceAll(spelled, {{"[", "."}, {"]", ""}}));
    const std::string value = Excerpt(whole, kMaxValueBytes);
    const auto [known, is_new] = parameters_.emplace(key, value);
    if (is_new) batch.push_back({{"key", key}, {"value", value}});
    // MLflow's parameters cannot change, but a resumed job's settings can.
    const std::string tag = "lockstep.now." + key;
    if (known->second != value || tags_.contains(tag)) tags[tag] = value;
    if (batch.size() == kMostTextsAtOnce)
      RETURN_IF_ERROR(SendBatch(client, "params", batch));
  }
  RETURN_IF_ERROR(SendBatch(client, "params", batch));
  for (const auto& [key, value] : tags) {
    if (std::exchange(tags_[key], value) != value)
      batch.push_back({{"key", key}, {"value", value}});
    if (batch.size() == kMostTextsAtOnce)
      RETURN_IF_ERROR(SendBatch(client, "tags", batch));
  }
  return SendBatch(client, "tags", batch);
}

absl::Status MlflowRun::SendMetrics(MlflowClient& client,
                                    const TrackedJob& tracked) {
  constexpr int64_t kPieceBytes = 4 << 20;
  const std::string path = MetricsPath(tracked.job.spec().output_dir());
  const ScopedFileConfinement confinement{AllowedPaths(tracked.allowed_paths)};
  const auto record =
      ReadOutputRecord(tracked.job.spec().output_dir()).value_or(std::nullopt);
  if (!record || record->folder_id() != tracked.folder_id || !PathExists(path))
    return absl::OkStatus();
  const absl::StatusOr<UniqueFd> file = OpenToRead(path);
  if (!file.ok()) return absl::InvalidArgumentError(file.status().message());
  Json batch = Json::array();
  // The last line is read again: a validation may have been added to it, or a
  // restart may have cut the file short.
  for (Bookmark next = bookmark_;;) {
    lseek(file->get(), next.offset, SEEK_SET);
    ASSIGN_OR_RETURN(const std::string piece,
                     ReadUpTo(file->get(), kPieceBytes, path));
    if (next.offset > 0 && next.offset == bookmark_.offset &&
        !piece.starts_with(fmt::format("{{\"step\":{},", bookmark_.step))) {
      next = bookmark_ = {};
      continue;
    }
    size_t begin = 0;
    for (size_t end = 0; (end = piece.find('\n', begin)) != std::string::npos;
         begin = end + 1) {
      const Json line =
          ParseJsonObject(std::string_view(piece).substr(begin, end - begin),
                          path)
              .value_or(Json());
      bookmark_ = {next.offset, WholeNumberOf(Member(line, "step")),
                   next.seconds_before};
      next.offset += static_cast<int64_t>(end + 1 - begin);
      if (Member(line, "step_seconds").is_number())
        next.seconds_before += line["step_seconds"].get<double>();
      AddMetrics(line, next.seconds_before, batch);
      if (batch.size() >= kMetricsAtOnce)
        RETURN_IF_ERROR(SendBatch(client, "metrics", batch));
    }
    if (begin == 0) return SendBatch(client, "metrics", batch);
  }
}

// Its time comes from the file, so MLflow sees a repeated request as one.
void MlflowRun::AddMetrics(const Json& line, double seconds, Json& batch) {
  const int64_t step = WholeNumberOf(Member(line, "step"));
  const auto add = [&](const std::string& key, const Json& value) {
    if (!value.is_number() || step <= last_steps_[key]) return;
    last_steps_[key] = step;
    batch.push_back(
        {{"key", key},
         {"value", value},
         {"step", step},
         {"timestamp", start_milliseconds_ + std::llround(1000 * seconds)}});
  };
  for (const auto& [key, value] : line.items()) {
    if (key != "step") add(MlflowKey(key), value);
  }
  for (const auto& [name, value] : Member(line, "figures").items())
    add("figures/" + MlflowKey(name), value);
  const Json& losses = Member(line, "validation_losses");
  for (const auto& [source, value] : losses.items())
    add("validation_losses/" + SourceKey(source, losses), value);
}

absl::Status MlflowRun::SendBatch(MlflowClient& client, const char* kind,
                                  Json& batch) const {
  constexpr size_t kMostInRequest = 1000;
  for (size_t first = 0; first < batch.size(); first += kMostInRequest) {
    const auto begin = batch.begin() + static_cast<int64_t>(first);
    const auto end = begin + static_cast<int64_t>(std::min(
                                 kMostInRequest, batch.size() - first));
    RETURN_IF_ERROR(
        client
            .Post("runs/log-batch", {{"run_id", id_}, {kind, Json(begin, end)}})
            .status());
  }
  batch.clear();
  return absl::OkStatus();
}

}  // namespace lockstep
