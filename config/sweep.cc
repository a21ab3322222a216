#include "config/sweep.h"

#include <google/protobuf/util/message_differencer.h>

#include <algorithm>
#include <set>

#include "absl/strings/ascii.h"
#include "absl/strings/str_join.h"
#include "base/file.h"
#include "base/text.h"

namespace lockstep {
namespace {

struct SweepAxis {
  std::string key;
  std::vector<std::string> values;
  std::vector<std::string> labels;  // For each value; fit for a folder's name.
};

// At the commas that are outside brackets and quotes.
std::vector<std::string> SplitValues(std::string_view text) {
  std::vector<std::string> values(1);
  int depth = 0;
  char quote = 0;
  for (const char c : text) {
    if (quote != 0) {
      quote = c == quote ? 0 : quote;
    } else if ((c == '"' || c == '\'') &&
               (depth > 0 || values.back().empty())) {
      quote = c;
    } else if (c == ',' && depth == 0) {
      values.emplace_back();
      continue;
    } else {
      depth += int{c == '[' || c == '{'} - int{c == ']' || c == '}'};
    }
    if (c != ' ' || !values.back().empty()) values.back() += c;
  }
  return values;
}

std::string LabelOfValue(std::string value) {
  constexpr size_t kMostBytes = 24;
  value.erase(0, value.size() - std::min(value.size(), kMostBytes));
  std::ranges::replace_if(
      value,
      [](char c) { return !absl::ascii_isalnum(c) && c != '.' && c != '-'; },
      '_');
  return value;
}

absl::StatusOr<SweepAxis> ParseAxis(const std::string& text) {
  const size_t sign = text.find('=');
  if (sign == std::string::npos)
    return InvalidArgument(
        "--vary {} has no values. Write it as in --vary training.seed=1,2.",
        text);
  SweepAxis axis{text.substr(0, sign),
                 SplitValues(std::string_view(text).substr(sign + 1))};
  if (axis.values.size() > kMaxSweepJobs)
    return InvalidArgument("--vary {} has over {} values. Use fewer.", axis.key,
                           kMaxSweepJobs);
  for (const std::string& value : axis.values) {
    if (value.empty() || std::ranges::count(axis.values, value) > 1)
      return InvalidArgument(
          "--vary {} has {}. Remove it; `null` stands for the default.",
          axis.key,
          value.empty() ? "an empty value" : Excerpt(value) + " twice");
    std::string label = LabelOfValue(axis.key.substr(axis.key.rfind('.') + 1)) +
                        "=" + LabelOfValue(value);
    if (std::ranges::count(axis.labels, label) > 0)
      label += fmt::format("+{}", axis.labels.size() + 1);
    axis.labels.push_back(label);
  }
  return axis;
}

// A --set, or one value of a --vary.
struct SweepSetting {
  std::string flag;
  std::string assignment;
};

// Whether applying it again would change nothing. That sees through the many
// ways to write a key: in a mapping, as a shorthand, or by its alternative.
bool IsInForce(const SweepSetting& setting, const JobFile& job) {
  JobFile again = job;
  return again.Override(setting.flag, setting.assignment).ok() &&
         google::protobuf::util::MessageDifferencer::Equals(again.spec(),
                                                            job.spec());
}

// A section may be cleared, and then have one of its keys varied.
bool ClearsSectionOf(const SweepSetting& setting, const std::string& key) {
  const size_t sign = setting.assignment.find('=');
  const std::string value = setting.assignment.substr(sign + 1);
  return (value.empty() || value == "null") &&
         key.starts_with(setting.assignment.substr(0, sign) + ".");
}

// Adds it to `given`, unless it undoes one of those.
absl::Status ApplyAxisValue(const std::string& key, const std::string& value,
                            std::vector<SweepSetting>& given, JobFile& job) {
  const SweepSetting varied{"--vary", key + "=" + value};
  const JobFile before = job;
  RETURN_IF_ERROR(job.Override(varied.flag, varied.assignment));
  for (const SweepSetting& earlier : given) {
    if (ClearsSectionOf(earlier, key) || IsInForce(earlier, job) ||
        !IsInForce(earlier, before))
      continue;
    return InvalidArgument("--vary {} would override {} {}. Keep one of them.",
                           key, earlier.flag, Excerpt(earlier.assignment, 100));
  }
  given.push_back(varied);
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<std::vector<JobFile>> ExpandSweep(
    const std::string& path, const std::vector<std::string>& overrides,
    const std::vector<std::string>& axes) {
  constexpr size_t kMostNameBytes = 125;
  std::vector<SweepAxis> parsed;
  std::set<std::string> keys;
  size_t count = 1;
  for (const std::string& text : axes) {
    ASSIGN_OR_RETURN(const SweepAxis axis, ParseAxis(text));
    if (!keys.insert(axis.key).second)
      return InvalidArgument("--vary {} is given twice. Keep one.", axis.key);
    count *= axis.values.size();
    if (count > kMaxSweepJobs)
      return InvalidArgument("A sweep may have {} jobs. Vary less.",
                             kMaxSweepJobs);
    parsed.push_back(axis);
  }
  ASSIGN_OR_RETURN(const JobFile base, JobFile::Read(path, overrides));
  std::vector<SweepSetting> fixed;
  fixed.reserve(overrides.size());
  for (const std::string& assignment : overrides)
    fixed.push_back({"--set", assignment});
  std::vector<JobFile> jobs(count, base);
  for (size_t index = 0; index < count; ++index) {
    JobFile& job = jobs[index];
    std::vector<std::string> labels;
    std::vector<SweepSetting> given = fixed;
    size_t stride = count;
    for (const SweepAxis& axis : parsed) {
      stride /= axis.values.size();
      const size_t chosen = index / stride % axis.values.size();
      RETURN_IF_ERROR(
          ApplyAxisValue(axis.key, axis.values[chosen], given, job));
      labels.push_back(axis.labels[chosen]);
    }
    const std::string label = absl::StrJoin(labels, ",");
    const std::string folder = job.spec().output_dir();
    if (folder.empty()) continue;  // Resolving the job says so.
    const std::string name =
        job.spec().name().empty() ? FileName(folder) : job.spec().name();
    job.Rename(Excerpt(fmt::format("{} {}", name, label), kMostNameBytes),
               JoinPath(folder, label));
  }
  return jobs;
}

}  // namespace lockstep
