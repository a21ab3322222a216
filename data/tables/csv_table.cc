// Uses Arrow's parser of blocks. Its reader of whole files reads far ahead, and
// cannot take a row that is longer than its block.
#include <arrow/csv/parser.h>
#include <arrow/memory_pool.h>

#include <algorithm>

#include "base/units.h"
#include "data/records/json_splitter.h"
#include "data/records/text_stream.h"
#include "data/tables/csv_header.h"
#include "data/tables/table.h"

namespace lockstep {
namespace {

constexpr size_t kMaxHeaderBytes = 2 << 20;
// A spreadsheet may pad its rows out to a million.
constexpr int64_t kMaxBlankBytes = 256 << 20;

// Row by row. They point into the parser.
std::vector<std::string_view> CellsOf(const arrow::csv::BlockParser& parser) {
  const size_t columns = parser.num_cols();
  std::vector<std::string_view> cells(parser.num_rows() * columns);
  for (size_t column = 0; column < columns && !cells.empty(); ++column) {
    size_t at = column;
    ARROW_UNUSED(parser.VisitColumn(
        column, [&](const uint8_t* data, uint32_t size, auto... /*flags*/) {
          cells[at] = {reinterpret_cast<const char*>(data), size};
          at += columns;
          return arrow::Status::OK();
        }));
  }
  return cells;
}

// Ownership: borrows `path` and `sink`.
class CsvTable {
 public:
  // `start` has been read from `stream`, and begins at the header.
  CsvTable(TextStream stream, std::string start, const CsvHeader& header,
           const std::string& path, RowSink& sink)
      : stream_(std::move(stream)),
        unparsed_(std::move(start)),
        number_(header.row),
        path_(path),
        sink_(sink) {
    options_.delimiter = header.separator;
    options_.newlines_in_values = true;
  }

  absl::Status Read() {
    while (true) {
      if (headers_.empty()) RETURN_IF_ERROR(ParseHeader());
      if (!headers_.empty()) RETURN_IF_ERROR(ParseRows());
      if (at_end_) break;
      RETURN_IF_ERROR(CheckLimits());
      RETURN_IF_ERROR(ReadMore());
    }
    if (unparsed_.find_first_not_of('\n') == std::string::npos)
      return absl::OkStatus();
    // To skip that row would be to skip all after it.
    return InvalidArgument(
        "{}, row {}: a quote is never closed. Close it, and write a quote "
        "inside a cell as two.",
        path_, number_);
  }

 private:
  // A row with another number of cells than the header.
  struct UnevenRow {
    int32_t index;  // Among the rows of its block.
    int32_t cells;  // 0 if it is passed over.
  };

  absl::Status CheckLimits() const {
    const size_t limit = headers_.empty() ? kMaxHeaderBytes : kMaxRecordBytes;
    if (unparsed_.size() > limit) {
      return InvalidArgument(
          "{}, row {}: a quote is never closed, or the {} is over the limit of "
          "{}. Close the quote, or shorten the row.",
          path_, number_, headers_.empty() ? "header" : "row",
          FormatBytes(limit));
    }
    if (blank_bytes_ <= kMaxBlankBytes) return absl::OkStatus();
    return InvalidArgument(
        "{} has a run of blank rows over the limit of {}. Remove them.", path_,
        FormatBytes(kMaxBlankBytes));
  }

  // An unfinished row is parsed from its start again, so the steps grow.
  absl::Status ReadMore() {
    constexpr size_t kLargestStep = 4 << 20;
    const size_t wanted =
        unparsed_.size() + std::min(unparsed_.size(), kLargestStep);
    do {
      ASSIGN_OR_RETURN(const std::string more, stream_.Read());
      at_end_ = more.empty();
      unparsed_ += at_end_ ? "\n" : more;
    } while (!at_end_ && unparsed_.size() < wanted);
    return absl::OkStatus();
  }

  // Leaves `headers_` empty if the header is unfinished.
  absl::Status ParseHeader() {
    arrow::csv::BlockParser parser(arrow::system_memory_pool(), options_,
                                   /*num_cols=*/-1, /*first_row=*/0,
                                   /*max_num_rows=*/1);
    uint32_t parsed = 0;
    if (!parser.Parse(unparsed_, &parsed).ok()) return absl::OkStatus();
    RETURN_IF_ERROR(CheckColumnCount(path_, parser.num_cols()));
    for (const std::string_view cell : CellsOf(parser))
      headers_.emplace_back(cell);
    unparsed_.erase(0, parsed);
    ++number_;
    return absl::OkStatus();
  }

  // Leaves only an unfinished row in `unparsed_`.
  absl::Status ParseRows() {
    std::vector<UnevenRow> uneven;
    arrow::csv::ParseOptions options = options_;
    options.invalid_row_handler = [&](const arrow::csv::InvalidRow& row) {
      const bool closes_markdown_fence = row.text == "```";
      uneven.push_back({static_cast<int32_t>(row.number),
                        IsBlankCell(row.text) || closes_markdown_fence
                            ? 0
                            : row.actual_columns});
      return arrow::csv::InvalidRowResult::Skip;
    };
    arrow::csv::BlockParser parser(arrow::system_memory_pool(), options,
                                   std::ssize(headers_), /*first_row=*/0,
                                   /*max_num_rows=*/INT32_MAX);
    uint32_t parsed = 0;
    if (const arrow::Status status = parser.Parse(unparsed_, &parsed);
        !status.ok())
      return DamagedTable(path_, number_ - 1, status);
    unparsed_.erase(0, parsed);
    blank_bytes_ += parsed;
    const std::vector<std::string_view> all_cells = CellsOf(parser);
    std::span<const std::string_view> cells = all_cells;
    auto next_uneven = uneven.begin();
    for (int32_t i = 0; i < parser.total_num_rows(); ++i, ++number_) {
      if (next_uneven != uneven.end() && next_uneven->index == i) {
        RETURN_IF_ERROR(PassUneven(*next_uneven++));
      } else {
        RETURN_IF_ERROR(Pass(cells.first(headers_.size())));
        cells = cells.subspan(headers_.size());
      }
    }
    return absl::OkStatus();
  }

  absl::Status Pass(std::span<const std::string_view> cells) {
    if (std::ranges::all_of(cells, IsBlankCell) || RepeatsHeader(cells))
      return absl::OkStatus();
    blank_bytes_ = 0;
    return sink_.CsvRow(number_, headers_, cells, stream_.progress());
  }

  absl::Status PassUneven(const UnevenRow& row) {
    if (row.cells == 0) return absl::OkStatus();
    blank_bytes_ = 0;
    return sink_.BadRow(
        number_,
        fmt::format("it has {}, but the header has {}. Put a cell that holds "
                    "the separator in double quotes{}.",
                    Plural(row.cells, "cell"), headers_.size(),
                    headers_.size() == 1 ? ", or remove any title or Markdown "
                                           "fence above the header"
                                         : ""));
  }

  // Joining files with `cat` leaves their headers, and their byte-order marks,
  // between the rows.
  bool RepeatsHeader(std::span<const std::string_view> cells) const {
    const auto without_mark = [](std::string_view cell) {
      return cell.substr(cell.starts_with("\uFEFF") ? 3 : 0);
    };
    return cells.size() > 1 &&
           std::ranges::equal(cells, headers_, std::equal_to<>(), without_mark);
  }

  TextStream stream_;
  std::string unparsed_;
  int64_t number_;  // Of the row that `unparsed_` starts with.
  const std::string& path_;
  RowSink& sink_;
  arrow::csv::ParseOptions options_;
  std::vector<std::string> headers_;
  int64_t blank_bytes_ = 0;  // Since the last block that gave a row.
  bool at_end_ = false;
};

}  // namespace

absl::Status ReadCsv(UniqueFd file, const std::string& path,
                     std::string_view separators,
                     const std::vector<std::string>& mapped_paths,
                     RowSink& sink) {
  ASSIGN_OR_RETURN(
      TextStream stream,
      TextStream::Over(std::move(file), path, TextDecoder::BadBytes::kRefused));
  ASSIGN_OR_RETURN(std::string start, stream.Read());
  if (start.find_first_not_of(" \t\n") == std::string::npos)
    return absl::OkStatus();
  const CsvHeader header = FindCsvHeader(start, separators, mapped_paths);
  start.erase(0, header.offset);
  return CsvTable(std::move(stream), std::move(start), header, path, sink)
      .Read();
}

}  // namespace lockstep
