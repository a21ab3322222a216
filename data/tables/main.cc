// lockstep-tables NAME: the table on standard input as JSON records, for
// TableRows, which says how they are written.
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstdio>

#include "absl/strings/ascii.h"
#include "data/records/table_rows.h"
#include "data/tables/cell_json.h"
#include "data/tables/table.h"

namespace lockstep {
namespace {

absl::Status WriteLine(TableLine kind, int64_t row, double progress,
                       std::string_view text) {
  const std::string line = fmt::format(
      "{} {} {:.4f} {}\n", static_cast<char>(kind), row, progress, text);
  return std::fwrite(line.data(), 1, line.size(), stdout) == line.size()
             ? absl::OkStatus()
             : absl::CancelledError();
}

std::string Dump(const OrderedJson& value) {
  return value.dump(-1, ' ', /*ensure_ascii=*/false,
                    OrderedJson::error_handler_t::replace);
}

// People capitalise headers, so the names that a record's parser knows are
// taken in any case.
std::string KeyOfHeader(const std::string& header) {
  constexpr std::array kKnown = {"chosen", "completion",  "conversations",
                                 "input",  "instruction", "messages",
                                 "output", "prompt",      "rejected",
                                 "system", "text"};
  const std::string name(absl::StripAsciiWhitespace(header));
  const std::string lower = absl::AsciiStrToLower(name);
  return std::ranges::count(kKnown, lower) > 0 ? lower : name;
}

class RecordWriter final : public RowSink {
 public:
  explicit RecordWriter(bool is_csv) : is_csv_(is_csv) {}

  // Member by member, so that two columns of one name are both seen.
  absl::Status Row(int64_t number, const arrow::RecordBatch& batch,
                   int64_t index, double progress) override {
    progress_ = progress;
    std::string record;
    for (int i = 0; i < batch.num_columns(); ++i) {
      const std::string& header = batch.column_name(i);
      OrderedJson cell = CellAsJson(*batch.column(i), index);
      // The header shows that this separator is followed by a space.
      if (is_csv_ && i > 0 && header.starts_with(' ')) {
        auto& text = cell.get_ref<std::string&>();
        if (text.starts_with(" \""))
          return BadRow(number,
                        "a space stands before a cell's opening quote. Remove "
                        "the spaces after the separators.");
        if (text.starts_with(' ')) text.erase(0, 1);
      }
      record +=
          fmt::format("{}{}:{}", i == 0 ? "" : ",",
                      Dump(is_csv_ ? KeyOfHeader(header) : header), Dump(cell));
    }
    return WriteLine(TableLine::kRecord, number, progress, "{" + record + "}");
  }

  absl::Status BadRow(int64_t number, const std::string& problem) override {
    return WriteLine(TableLine::kBadRow, number, progress_, Dump(problem));
  }

 private:
  const bool is_csv_;
  double progress_ = 0;
};

absl::Status Convert(const std::string& path) {
  const std::string extension = ExtensionOf(path);
  UniqueFd file(STDIN_FILENO);
  RecordWriter writer(extension != ".parquet" && extension != ".arrow");
  if (extension == ".parquet")
    return ReadParquet(std::move(file), path, writer);
  if (extension == ".arrow") return ReadArrow(std::move(file), path, writer);
  return ReadCsv(std::move(file), path, extension == ".tsv" ? '\t' : 0, writer);
}

}  // namespace
}  // namespace lockstep

int main(int argc, char** argv) {
  using lockstep::TableLine;
  if (argc != 2) {
    std::fputs("Only lockstep runs this program.\n", stderr);
    return 2;
  }
  const absl::Status status = lockstep::Convert(argv[1]);
  const absl::Status written =
      lockstep::WriteLine(status.ok() ? TableLine::kEnd : TableLine::kError, 0,
                          1, lockstep::Dump(lockstep::MessageOf(status)));
  // Arrow's thread may still be reading.
  _exit(written.ok() && std::fflush(stdout) == 0 ? 0 : 1);
}
