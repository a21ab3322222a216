#include <arrow/buffer.h>
#include <arrow/io/memory.h>
#include <arrow/ipc/reader.h>
#include <sys/mman.h>
#include <sys/stat.h>

#include <chrono>
#include <functional>
#include <thread>

#include "absl/cleanup/cleanup.h"
#include "base/units.h"
#include "data/tables/memory_limits.h"
#include "data/tables/table.h"

namespace lockstep {
namespace {

using Batch = std::shared_ptr<arrow::RecordBatch>;

struct Batches {
  std::shared_ptr<arrow::Schema> schema;
  std::function<arrow::Result<Batch>()> next;  // Null at the end.
  std::function<double()> progress;
};

// As a file with an index, or as the stream that `datasets` writes.
arrow::Result<Batches> OpenBatches(std::string_view bytes,
                                   arrow::MemoryPool& pool) {
  const auto file = std::make_shared<arrow::io::BufferReader>(
      std::make_shared<arrow::Buffer>(bytes));
  auto options = arrow::ipc::IpcReadOptions::Defaults();
  options.memory_pool = &pool;
  options.use_threads = false;
  if (bytes.starts_with("ARROW1")) {
    ARROW_ASSIGN_OR_RAISE(
        const auto reader,
        arrow::ipc::RecordBatchFileReader::Open(file, options));
    const auto taken = std::make_shared<int>(0);
    return Batches{reader->schema(),
                   [reader, taken]() -> arrow::Result<Batch> {
                     return *taken < reader->num_record_batches()
                                ? reader->ReadRecordBatch((*taken)++)
                                : Batch();
                   },
                   [reader, taken] {
                     return static_cast<double>(*taken) /
                            reader->num_record_batches();
                   }};
  }
  ARROW_ASSIGN_OR_RAISE(
      const auto reader,
      arrow::ipc::RecordBatchStreamReader::Open(file, options));
  return Batches{reader->schema(), [reader] { return reader->Next(); },
                 [file, bytes] {
                   return static_cast<double>(file->Tell().ValueOr(0)) /
                          static_cast<double>(bytes.size());
                 }};
}

absl::Status ReadBatches(std::string_view bytes, const std::string& path,
                         RowSink& sink) {
  MemoryBudget budget{.limit_bytes = MaxUnpackedBytes(std::ssize(bytes))};
  BudgetedPool pool(budget);
  Batches batches;
  RETURN_IF_ERROR(OpenWithinLimit(
      path, [&] { return OpenBatches(bytes, pool).Value(&batches); }));
  RETURN_IF_ERROR(CheckColumnCount(path, batches.schema->num_fields()));
  for (int64_t rows = 0;;) {
    const arrow::Result<Batch> batch = batches.next();
    if (budget.exceeded) {
      return InvalidArgument(
          "{}, from row {}: a compressed batch unpacks to over the limit of "
          "{}. Write the file without compression, or in smaller batches.",
          path, rows + 1, FormatBytes(budget.limit_bytes));
    }
    if (!batch.ok()) return DamagedTable(path, rows, batch.status());
    if (*batch == nullptr) return absl::OkStatus();
    if (const arrow::Status valid = (*batch)->ValidateFull(); !valid.ok())
      return DamagedTable(path, rows, valid);
    const double progress = batches.progress();
    for (int64_t i = 0; i < (*batch)->num_rows(); ++i)
      RETURN_IF_ERROR(sink.Row(++rows, **batch, i, progress));
  }
}

}  // namespace

// One batch may be the whole file, and Arrow takes a batch whole. So the file
// is mapped. If it is cut short meanwhile, only this process dies.
absl::Status ReadArrow(UniqueFd file, const std::string& path, RowSink& sink) {
  struct stat facts = {};
  if (fstat(file.get(), &facts) != 0) return SystemError("read", path);
  const size_t size = facts.st_size;
  if (size == 0) return ReadBatches("", path, sink);
  void* const mapped =
      mmap(nullptr, size, PROT_READ, MAP_SHARED, file.get(), /*offset=*/0);
  if (mapped == MAP_FAILED) return SystemError("read", path);
  const absl::Cleanup unmap = [&] { munmap(mapped, size); };
  // Pages that were read would stay resident. It takes a thread to let them go,
  // since Arrow validates a whole batch in one call.
  const std::jthread releaser([&](const std::stop_token& stop) {
    while (!stop.stop_requested()) {
      std::this_thread::sleep_for(std::chrono::milliseconds(5));
      madvise(mapped, size, MADV_DONTNEED);
    }
  });
  return ReadBatches({static_cast<const char*>(mapped), size}, path, sink);
}

}  // namespace lockstep
