// lockstep-tables NAME: the table on standard input as JSON records, for
// TableRows, which says how they are written.
#include <unistd.h>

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

class RecordWriter final : public RowSink {
 public:
  // Member by member, so that two columns of one name are both seen.
  absl::Status Row(int64_t number, const arrow::RecordBatch& batch,
                   int64_t index, double progress) override {
    std::string record;
    for (int i = 0; i < batch.num_columns(); ++i) {
      record += fmt::format(
          "{}{}:{}", i == 0 ? "" : ",",
          Dump(std::string(absl::StripAsciiWhitespace(batch.column_name(i)))),
          Dump(CellAsJson(*batch.column(i), index)));
    }
    progress_ = progress;
    return WriteLine(TableLine::kRecord, number, progress, "{" + record + "}");
  }

  absl::Status BadRow(int64_t number, const std::string& problem) override {
    return WriteLine(TableLine::kBadRow, number, progress_, Dump(problem));
  }

 private:
  double progress_ = 0;
};

absl::Status Convert(const std::string& path) {
  const std::string extension = ExtensionOf(path);
  UniqueFd file(STDIN_FILENO);
  RecordWriter writer;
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
