// lockstep-tables NAME SEPARATOR [MAPPED_PATH...]: the table on standard input
// as JSON records, for TableRows, which says how they are written. SEPARATOR
// may be empty.
#include <unistd.h>

#include <cstdio>
#include <optional>

#include "base/units.h"
#include "data/records/json_splitter.h"
#include "data/records/table_rows.h"
#include "data/tables/cell_json.h"
#include "data/tables/csv_header.h"
#include "data/tables/row_size.h"
#include "data/tables/table.h"

namespace lockstep {
namespace {

absl::Status WriteLine(TableLine kind, int64_t row, double progress,
                       std::string_view text) {
  const std::string start =
      fmt::format("{} {} {:.4f} ", static_cast<char>(kind), row, progress);
  for (const std::string_view part : {std::string_view(start), text, {"\n"}}) {
    if (std::fwrite(part.data(), 1, part.size(), stdout) != part.size())
      return absl::CancelledError();
  }
  return absl::OkStatus();
}

std::string Dump(const OrderedJson& value) {
  return value.dump(-1, ' ', /*ensure_ascii=*/false,
                    OrderedJson::error_handler_t::replace);
}

// Member by member, so that two columns of one name are both seen.
void AddMember(const std::string& key, const OrderedJson& cell,
               std::string& record) {
  if (cell.is_null() && IsBlankCell(key)) return;
  if (record.size() > 1) record += ',';
  record += Dump(key) + ':';
  record += Dump(cell);
}

class RecordWriter final : public RowSink {
 public:
  explicit RecordWriter(const std::vector<std::string>& mapped_paths)
      : mapped_paths_(mapped_paths) {}

  absl::Status Row(int64_t number, const arrow::RecordBatch& batch,
                   int64_t index, double progress) override {
    progress_ = progress;
    RowSize size;
    for (int i = 0; i < batch.num_columns(); ++i) {
      size.Add(*batch.column(i), index);
      if (!size.fits())
        return BadRow(number, size.Problem(batch.column_name(i)));
    }
    if (!notes_) notes_.emplace(*batch.schema(), mapped_paths_);
    std::string record = "{";
    for (int i = 0; i < batch.num_columns(); ++i) {
      const std::string& header = batch.column_name(i);
      AddMember(header,
                CellAsJson(*batch.column(i), index, notes_->OfColumn(header)),
                record);
    }
    return Finish(number, record);
  }

  absl::Status CsvRow(int64_t number, std::span<const std::string> headers,
                      std::span<const std::string_view> cells,
                      double progress) override {
    progress_ = progress;
    RowSize size;
    for (size_t i = 0; i < cells.size(); ++i) {
      size.AddText(cells[i]);
      if (!size.fits()) return BadRow(number, size.Problem(headers[i]));
    }
    std::string record = "{";
    for (size_t i = 0; i < cells.size(); ++i) {
      std::string_view text = cells[i];
      // The header shows that this separator is followed by a space.
      if (i > 0 && headers[i].starts_with(' ')) {
        if (text.starts_with(" \""))
          return BadRow(number,
                        "a space stands before a cell's opening quote. Remove "
                        "the spaces after the separators.");
        if (text.starts_with(' ')) text.remove_prefix(1);
      }
      AddMember(KeyOfHeader(headers[i]),
                IsBlankCell(text) ? OrderedJson() : OrderedJson(text), record);
    }
    return Finish(number, record);
  }

  absl::Status BadRow(int64_t number, const std::string& problem) override {
    RETURN_IF_ERROR(
        WriteLine(TableLine::kBadRow, number, progress_, Dump(problem)));
    // It may end the job, and the rows after it may be as slow to refuse.
    return std::fflush(stdout) == 0 ? absl::OkStatus() : absl::CancelledError();
  }

 private:
  absl::Status Finish(int64_t number, std::string& record) {
    record += '}';
    if (std::ssize(record) <= kMaxRecordBytes)
      return WriteLine(TableLine::kRecord, number, progress_, record);
    return BadRow(number, fmt::format("as JSON it is over the limit of {}. "
                                      "Split it into several.",
                                      FormatBytes(kMaxRecordBytes)));
  }

  const std::vector<std::string>& mapped_paths_;
  std::optional<TableNotes> notes_;
  double progress_ = 0;
};

absl::Status Convert(const std::string& path, std::string_view separators,
                     const std::vector<std::string>& mapped_paths) {
  const std::string extension = ExtensionOf(path);
  UniqueFd file(STDIN_FILENO);
  RecordWriter writer(mapped_paths);
  if (extension == ".parquet")
    return ReadParquet(std::move(file), path, writer);
  if (extension == ".arrow") return ReadArrow(std::move(file), path, writer);
  if (separators.empty()) separators = extension == ".tsv" ? "\t,;|" : ",;\t|";
  return ReadCsv(std::move(file), path, separators, mapped_paths, writer);
}

}  // namespace
}  // namespace lockstep

int main(int argc, char** argv) {
  using lockstep::TableLine;
  if (argc < 3) {
    std::fputs("Only lockstep runs this program.\n", stderr);
    return 2;
  }
  const absl::Status status =
      lockstep::Convert(argv[1], argv[2], {argv + 3, argv + argc});
  const absl::Status written =
      lockstep::WriteLine(status.ok() ? TableLine::kEnd : TableLine::kError, 0,
                          1, lockstep::Dump(lockstep::MessageOf(status)));
  return written.ok() && std::fflush(stdout) == 0 ? 0 : 1;
}
