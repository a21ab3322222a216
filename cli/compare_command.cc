#include <algorithm>
#include <set>

#include "absl/strings/str_join.h"
#include "base/file.h"
#include "base/json.h"
#include "base/text.h"
#include "base/units.h"
#include "cli/api_output.h"
#include "cli/job_selection.h"
#include "config/spec_fields.h"
#include "output/metrics_lines.h"
#include "output/output_layout.h"
#include "output/output_record.h"
#include "output/saved_job.h"

namespace lockstep::cli {
namespace {

struct ComparedRun {
  std::string label;  // As the user named it.
  v1::Job job;
  std::map<std::string, std::string> settings;
};

absl::StatusOr<ComparedRun> ReadRunFolder(const std::string& folder) {
  ASSIGN_OR_RETURN(const auto record, ReadOutputRecord(folder));
  if (!record)
    return FailedPrecondition("{} is no job's output folder: it has no {}.",
                              folder, kOutputRecordName);
  ComparedRun run{folder};
  v1::Job& job = run.job;
  ASSIGN_OR_RETURN(const internal::SavedJob saved, ReadSavedJob(folder));
  *job.mutable_spec() = saved.job().spec();
  job.set_name(job.spec().name());
  job.set_owner(record->owner());
  ASSIGN_OR_RETURN(const MetricsDigest metrics, MetricsDigest::Read(folder));
  if (metrics.last) *job.mutable_metrics() = *metrics.last;
  if (metrics.last_validated)
    *job.mutable_last_validated() = *metrics.last_validated;
  ASSIGN_OR_RETURN(*job.mutable_usage(), ReadUsage(folder));
  job.set_step(job.metrics().step());
  if (const auto best = metrics.validations.Best()) {
    job.set_validation_loss(metrics.validations.losses().rbegin()->second);
    job.set_best_step(best->step);
    job.set_best_validation_loss(best->loss);
  }
  return run;
}

// A folder wins over a job or a sweep of the same name.
absl::Status ReadRuns(const ClientArguments& client, const std::string& name,
                      std::vector<ComparedRun>& runs) {
  if (PathExists(name) || !(name.starts_with("job-") || IsSweepId(name))) {
    ASSIGN_OR_RETURN(runs.emplace_back(), ReadRunFolder(name));
    return absl::OkStatus();
  }
  ASSIGN_OR_RETURN(const Client api, Connect(client));
  ASSIGN_OR_RETURN(std::vector<SelectedJob> selection, SelectJobs(api, {name}));
  for (SelectedJob& selected : selection) {
    v1::Job& job = selected.job;
    if (!job.has_spec()) {
      ASSIGN_OR_RETURN(job, api.GetJob(job.id()));
    }
    runs.push_back({job.id(), job});
  }
  return absl::OkStatus();
}

std::set<std::string> DifferingKeys(const std::vector<ComparedRun>& runs) {
  std::set<std::string> keys;
  for (const ComparedRun& run : runs) {
    for (const auto& setting : run.settings) {
      if (std::ranges::any_of(runs, [&](const ComparedRun& other) {
            const auto found = other.settings.find(setting.first);
            return found == other.settings.end() ||
                   found->second != setting.second;
          }))
        keys.insert(setting.first);
    }
  }
  keys.erase("name");
  keys.erase("output_dir");
  return keys;
}

// Empty if their validation losses can be compared.
std::string DescribeValidationData(const std::vector<ComparedRun>& runs) {
  std::vector<std::string> fingerprints;
  std::vector<std::string> groups;
  std::vector<std::string> unknown;
  for (const ComparedRun& run : runs) {
    if (!run.job.has_validation_loss()) continue;
    const std::string& data = run.job.metrics().validation_data();
    const auto found = std::ranges::find(fingerprints, data);
    if (data.empty()) {
      unknown.push_back(run.label);
    } else if (found != fingerprints.end()) {
      groups[found - fingerprints.begin()] += ", " + run.label;
    } else {
      fingerprints.push_back(data);
      groups.push_back(run.label);
    }
  }
  if (groups.size() > 1) {
    return fmt::format(
        "These were validated on different data, so their validation losses "
        "cannot be compared: {}.",
        absl::StrJoin(groups, "; "));
  }
  if (unknown.empty() || unknown.size() + groups.size() < 2) return "";
  return fmt::format(
      "An earlier release did not record what {} validated on, so the "
      "validation losses may not compare.",
      absl::StrJoin(unknown, ", "));
}

// DPO's figures in the last step and the last validation, by their metrics'
// names.
Json PairFiguresOf(const v1::Job& job) {
  Json figures = Json::object();
  for (const std::string name : {"reward_accuracy", "reward_margin",
                                 "chosen_logprob", "rejected_logprob"}) {
    for (const auto& [key, step] :
         {std::pair{name, &job.metrics()},
          {"validation_" + name, &job.last_validated()}}) {
      const auto* field = v1::StepMetrics::descriptor()->FindFieldByName(key);
      if (step->GetReflection()->HasField(*step, field))
        figures[key] = step->GetReflection()->GetDouble(*step, field);
    }
  }
  return figures;
}

// From validation, if any run has that. A column never mixes the two.
void AddPairColumns(const std::vector<ComparedRun>& runs, Rows& rows) {
  const auto any_has = [&](const std::string& key) {
    return std::ranges::any_of(runs, [&](const ComparedRun& run) {
      return PairFiguresOf(run.job).contains(key);
    });
  };
  const bool validated = any_has("validation_reward_accuracy");
  for (const auto& [name, title] : {std::pair{"reward_accuracy", "ACCURACY"},
                                    {"reward_margin", "MARGIN"},
                                    {"chosen_logprob", "CHOSEN"},
                                    {"rejected_logprob", "REJECTED"}}) {
    const std::string key = std::string(validated ? "validation_" : "") + name;
    if (!any_has(key)) continue;
    rows[0].push_back(std::string(validated ? "VAL " : "") + title);
    for (size_t i = 0; i < runs.size(); ++i) {
      const Json figures = PairFiguresOf(runs[i].job);
      rows[i + 1].push_back(
          figures.contains(key)
              ? fmt::format("{:.2f}", figures[key].get<double>())
              : "-");
    }
  }
}

// Null where it is not known.
Json ResultsOf(const v1::Job& job) {
  const auto when = [](bool is_known, const auto& value) {
    return is_known ? Json(value) : Json();
  };
  const std::optional<double> speed = MeanTokensPerSecond(job.usage());
  return {{"name", job.name()},
          {"output_dir", job.spec().output_dir()},
          {"id", when(!job.id().empty(), job.id())},
          {"state", when(!job.id().empty(), v1::Job::State_Name(job.state()))},
          {"step", job.step()},
          {"loss", when(job.has_metrics(), job.metrics().loss())},
          {"validation_loss",
           when(job.has_validation_loss(), job.validation_loss())},
          {"validation_data", when(!job.metrics().validation_data().empty(),
                                   job.metrics().validation_data())},
          {"best_step", when(job.best_step() > 0, job.best_step())},
          {"best_validation_loss",
           when(job.best_step() > 0, job.best_validation_loss())},
          {"tokens_per_second", when(speed.has_value(), speed.value_or(0))}};
}

absl::Status PrintComparisonJson(const std::vector<ComparedRun>& runs,
                                 const std::set<std::string>& keys) {
  Json list = Json::array();
  for (const ComparedRun& run : runs) {
    Json& entry = list.emplace_back(ResultsOf(run.job));
    entry.update(PairFiguresOf(run.job));
    entry["settings"] = Json::object();
    for (const std::string& key : keys)
      entry["settings"][key] =
          run.settings.contains(key) ? Json(run.settings.at(key)) : Json();
  }
  PrintResult(Json{{"runs", list}}.dump(2, ' ', /*ensure_ascii=*/true,
                                        Json::error_handler_t::replace) +
              "\n");
  return absl::OkStatus();
}

}  // namespace

absl::Status Compare(const ClientArguments& client,
                     const std::vector<std::string>& runs) {
  std::vector<ComparedRun> compared;
  for (const std::string& name : runs)
    RETURN_IF_ERROR(ReadRuns(client, name, compared));
  for (ComparedRun& run : compared) run.settings = Flatten(run.job.spec(), "");
  const std::set<std::string> keys = DifferingKeys(compared);
  if (const std::string remark = DescribeValidationData(compared);
      !remark.empty())
    PrintRemark(OneLine(remark));
  if (client.json) return PrintComparisonJson(compared, keys);
  Rows rows = {{"RUN"}};
  rows[0].insert(rows[0].end(), keys.begin(), keys.end());
  rows[0].insert(rows[0].end(), {"STATE", "STEP", "LOSS", "VALIDATION",
                                 "BEST VALIDATION", "TOKENS/S"});
  for (ComparedRun& run : compared) {
    const v1::Job& job = run.job;
    std::vector<std::string>& row = rows.emplace_back(1, run.label);
    for (const std::string& key : keys)
      row.push_back(OrDash(run.settings[key]));
    const std::optional<double> speed = MeanTokensPerSecond(job.usage());
    row.insert(
        row.end(),
        {job.id().empty() ? "-" : SpellEnum(job.state()),
         std::to_string(job.step()),
         job.has_metrics() ? fmt::format("{:.4f}", job.metrics().loss()) : "-",
         job.has_validation_loss()
             ? fmt::format("{:.4f}", job.validation_loss())
             : "-",
         BestOf(job), speed ? FormatCount(*speed) : "-"});
  }
  AddPairColumns(compared, rows);
  if (keys.empty() && compared.size() > 1)
    PrintRemark("Their settings are the same.");
  return PrintTable(rows);
}

}  // namespace lockstep::cli
