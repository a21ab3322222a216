#include "data/records/table_rows.h"

#include <unistd.h>

#include "absl/strings/numbers.h"
#include "absl/strings/str_split.h"
#include "base/json.h"
#include "base/machine.h"
#include "base/units.h"
#include "data/records/json_splitter.h"

namespace lockstep {

absl::Status TableRows::Start() {
  const std::string program = JoinPath(ExecutableFolder(), "lockstep-tables");
  if (!PathExists(program)) {
    return WithBlame(
        Blame::kNode,
        FailedPrecondition("{} is a table, and {}, which reads those, is "
                           "missing. Install Lockstep again.",
                           path_, program));
  }
  std::vector<std::string> arguments = options_.fields.Paths();
  arguments.insert(arguments.begin(), {program, path_, options_.separator});
  ASSIGN_OR_RETURN(SocketPair sockets, SocketPair::Create());
  ASSIGN_OR_RETURN(
      converter_,
      Subprocess::Start(
          {.arguments = arguments,
           .descriptors = {{STDIN_FILENO, file_.get()},
                           {STDOUT_FILENO, sockets.theirs.get()}}}));
  lines_ = std::move(sockets.ours);
  return absl::OkStatus();
}

absl::StatusOr<std::string_view> TableRows::NextLine() {
  constexpr size_t kReadBytes = 256 << 10;
  size_t end = buffer_.find('\n', used_);
  while (end == std::string::npos) {
    buffer_.erase(0, std::exchange(used_, 0));
    const size_t held = buffer_.size();
    if (held > kMaxRecordBytes + kReadBytes)
      return InvalidArgument(
          "{} has a row over the limit of {}. Split it into several.", path_,
          FormatBytes(kMaxRecordBytes));
    buffer_.resize(held + kReadBytes);
    const ssize_t got =
        TEMP_FAILURE_RETRY(read(lines_.get(), &buffer_[held], kReadBytes));
    if (got <= 0)
      return DataLoss(
          "{} could not be read: its reader {}. The file may be damaged; "
          "download or write it again.",
          path_, converter_->Wait().Describe());
    buffer_.resize(held + got);
    end = buffer_.find('\n', held);
  }
  const size_t begin = std::exchange(used_, end + 1);
  return std::string_view(buffer_).substr(begin, end - begin);
}

absl::StatusOr<std::optional<RawRecord>> TableRows::Next() {
  if (ended_) return std::nullopt;
  if (!converter_) RETURN_IF_ERROR(Start());
  ASSIGN_OR_RETURN(const std::string_view line, NextLine());
  std::vector<std::string> parts = absl::StrSplit(
      absl::string_view(line.data(), line.size()), absl::MaxSplits(' ', 3));
  RawRecord record;
  if (parts.size() != 4 || !absl::SimpleAtoi(parts[1], &record.line) ||
      !absl::SimpleAtod(parts[2], &progress_))
    return absl::InternalError(
        "lockstep-tables is of another release. Install Lockstep again.");
  const auto kind = static_cast<TableLine>(line[0]);
  if (kind == TableLine::kRecord) {
    record.bytes = std::move(parts[3]);
    record.is_csv = is_csv_;
    return record;
  }
  ended_ = kind == TableLine::kEnd;
  if (ended_) return std::nullopt;
  const std::string message = Json::parse(parts[3]);
  if (kind == TableLine::kError) return absl::InvalidArgumentError(message);
  record.damage =
      InvalidArgument("{}: {}", PlaceOfRecord(path_, record.line), message);
  if (!options_.skips_bad_records) return record.damage;
  return record;
}

}  // namespace lockstep
