#include <arrow/io/file.h>
#include <parquet/arrow/reader.h>
#include <parquet/exception.h>

#include "base/units.h"
#include "data/records/json_splitter.h"
#include "data/tables/memory_limits.h"
#include "data/tables/table.h"

namespace lockstep {
namespace {

// Ownership: borrows `path` and `sink`.
class ParquetTable {
 public:
  ParquetTable(const std::string& path, RowSink& sink)
      : path_(path), sink_(sink) {}

  absl::Status Read(UniqueFd file) {
    RETURN_IF_ERROR(Open(std::move(file)));
    for (int group = 0; group < metadata_->num_row_groups(); ++group) {
      RETURN_IF_ERROR(SetLimitsFor(*metadata_->RowGroup(group)));
      const int64_t rows_before = rows_;
      absl::Status status = ReadGroup(group, rows_before, kBatchRows);
      // Rows that are too large together may fit one by one.
      if (!status.ok() && std::exchange(budget_.exceeded, false))
        status = ReadGroup(group, rows_before, /*batch_rows=*/1);
      RETURN_IF_ERROR(status);
    }
    return absl::OkStatus();
  }

 private:
  static constexpr int64_t kBatchRows = 64;

  absl::Status Open(UniqueFd file) {
    // A row group may be gigabytes, so it is read a page at a time.
    parquet::ReaderProperties pages(&page_pool_);
    pages.enable_buffered_stream();
    pages.set_buffer_size(1 << 10);  // For each column. Arrow grows it at need.
    pages.set_page_checksum_verification(true);
    parquet::ArrowReaderProperties rows;
    rows.set_pre_buffer(false);
    rows.set_arrow_extensions_enabled(true);  // For cells that hold JSON.
    parquet::arrow::FileReaderBuilder builder;
    builder.properties(rows)->memory_pool(&value_pool_);
    RETURN_IF_ERROR(OpenWithinLimit(path_, [&]() -> arrow::Status {
      ARROW_ASSIGN_OR_RAISE(const auto input,
                            arrow::io::ReadableFile::Open(
                                file.Release(), arrow::system_memory_pool()));
      ARROW_ASSIGN_OR_RAISE(file_bytes_, input->GetSize());
      ARROW_RETURN_NOT_OK(builder.Open(input, pages));
      metadata_ = builder.raw_reader()->metadata();
      return metadata_->num_columns() > kMaxColumns
                 ? arrow::Status::OK()
                 : builder.Build().Value(&reader_);
    }));
    return CheckColumnCount(path_, metadata_->num_columns());
  }

  absl::Status SetLimitsFor(const parquet::RowGroupMetaData& group) {
    stored_bytes_ = 0;
    for (int i = 0; i < group.num_columns(); ++i) {
      stored_bytes_ += std::clamp<int64_t>(
          group.ColumnChunk(i)->total_compressed_size(), 0, file_bytes_);
    }
    stored_bytes_ = std::min(stored_bytes_, file_bytes_);
    page_pool_.LimitEachAllocation(MaxPageBytes(stored_bytes_));
    budget_.limit_bytes = MaxUnpackedBytes(stored_bytes_);
    // Where the index already shows it, nothing need be unpacked.
    if (group.num_rows() <= 0 ||
        group.total_byte_size() / group.num_rows() <= 2 * kMaxRecordBytes)
      return absl::OkStatus();
    return InvalidArgument(
        "{}, from row {}: a row is over the limit of {}. Split it into "
        "several.",
        path_, rows_ + 1, FormatBytes(kMaxRecordBytes));
  }

  // Goes on from where an earlier call stopped.
  absl::Status ReadGroup(int group, int64_t rows_before, int64_t batch_rows) {
    const auto batches = reader_->GetRecordBatchReader({group});
    if (!batches.ok()) return Explain(batches.status());
    for (int64_t row = rows_before;;) {
      // Arrow cannot seek, so what has been passed on is read again.
      reader_->set_batch_size(row < rows_ ? std::min(kBatchRows, rows_ - row)
                                          : batch_rows);
      const auto next = (*batches)->Next();
      if (!next.ok()) return Explain(next.status());
      if (*next == nullptr) return absl::OkStatus();
      const arrow::RecordBatch& batch = **next;
      if (const arrow::Status valid = batch.ValidateFull(); !valid.ok())
        return Explain(valid);
      const double progress = static_cast<double>(rows_) /
                              static_cast<double>(metadata_->num_rows());
      for (int64_t i = 0; i < batch.num_rows(); ++i) {
        if (++row > rows_)
          RETURN_IF_ERROR(sink_.Row(++rows_, batch, i, progress));
      }
    }
  }

  absl::Status Explain(const arrow::Status& failure) const {
    constexpr std::string_view kFix =
        "Split any huge row into several, and write the file with smaller "
        "pages: in pyarrow, `write_batch_size=1`.";
    if (page_pool_.oversized_bytes() > 0) {
      return InvalidArgument(
          "{}, from row {}: a page of {} is over the limit of {}. {}", path_,
          rows_ + 1, FormatBytes(page_pool_.oversized_bytes()),
          FormatBytes(MaxPageBytes(stored_bytes_)), kFix);
    }
    if (!budget_.exceeded) return DamagedTable(path_, rows_, failure);
    return InvalidArgument(
        "{}, row {}: with its pages, it unpacks to over the limit of {}. {}",
        path_, rows_ + 1, FormatBytes(budget_.limit_bytes), kFix);
  }

  const std::string& path_;
  RowSink& sink_;
  MemoryBudget budget_;
  BudgetedPool page_pool_{budget_};
  BudgetedPool value_pool_{budget_};
  std::shared_ptr<parquet::FileMetaData> metadata_;
  std::unique_ptr<parquet::arrow::FileReader> reader_;
  int64_t file_bytes_ = 0;
  int64_t stored_bytes_ = 0;  // Of the row group that is being read.
  int64_t rows_ = 0;          // That the sink has had.
};

}  // namespace

absl::Status ReadParquet(UniqueFd file, const std::string& path,
                         RowSink& sink) {
  try {
    return ParquetTable(path, sink).Read(std::move(file));
  } catch (const parquet::ParquetException& error) {
    return DamagedTable(path, 0, arrow::Status::IOError(error.what()));
  }
}

}  // namespace lockstep
