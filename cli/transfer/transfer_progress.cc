#include "cli/transfer/transfer_progress.h"

#include "base/units.h"
#include "cli/terminal.h"

namespace lockstep::cli {

TransferProgress::TransferProgress(std::string activity, int64_t total_bytes,
                                   int64_t done_bytes)
    : activity_(std::move(activity)),
      total_bytes_(total_bytes),
      first_bytes_(done_bytes),
      done_bytes_(done_bytes) {}

TransferProgress::~TransferProgress() { ShowLiveLine(""); }

void TransferProgress::Add(int64_t bytes) {
  const bool is_first = done_bytes_ == first_bytes_;
  done_bytes_ += bytes;
  const bool is_live = HasLiveLine();
  if (bytes == 0 ||
      (!(is_live && is_first) && since_shown_.Seconds() < (is_live ? 0.1 : 5)))
    return;
  since_shown_.Lap();
  const double rate =
      static_cast<double>(done_bytes_ - first_bytes_) / since_start_.Seconds();
  const std::string line = fmt::format(
      "{}: {} of {}  {}/s  {} left", activity_, FormatBytes(done_bytes_),
      FormatBytes(total_bytes_), FormatBytes(static_cast<int64_t>(rate)),
      FormatSeconds(static_cast<double>(total_bytes_ - done_bytes_) / rate));
  is_live ? ShowLiveLine(line) : PrintRemark(line);
}

}  // namespace lockstep::cli
