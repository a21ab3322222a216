#include "data/records/foreign_formats.h"

namespace lockstep {
namespace {

using std::string_view_literals::operator""sv;

struct ForeignFormat {
  size_t offset;
  std::string_view magic;  // Long enough that no prose starts with it.
  std::string_view name;
  std::string_view advice;
};

constexpr std::string_view kFromArrow =
    "Convert it to JSONL, for example with the datasets library's to_json";
constexpr std::string_view kUnpack = "Unpack it and name the files inside";
constexpr std::string_view kRecompress =
    "Decompress it, or compress it with gzip or zstd instead";

constexpr ForeignFormat kForeignFormats[] = {
    {0, "PAR1\x15", "a Parquet file",
     "Convert it to JSONL, for example with `duckdb -c \"COPY (FROM "
     "'in.parquet') TO 'out.jsonl' (FORMAT json)\"`"},
    {0, "ARROW1\0"sv, "an Arrow file", kFromArrow},
    {0, "\xFF\xFF\xFF\xFF", "an Arrow stream", kFromArrow},
    {0, "PK\x03\x04", "a zip archive or an Office document",
     "Unpack it and name the files inside, or export it as text"},
    {0, "7z\xBC\xAF", "a 7-Zip archive", kUnpack},
    {257, "ustar\0"sv, "a tar archive", kUnpack},
    {257, "ustar  \0"sv, "a tar archive", kUnpack},
    {1, "7zXZ\0"sv, "compressed with xz", kRecompress},
    {4, "1AY&SY", "compressed with bzip2", kRecompress},
    {0, "\x04\x22\x4D\x18", "compressed with LZ4", kRecompress},
    {0, "\x1F\x8B", "compressed twice", "Decompress it once"},
    {0, "%PDF-", "a PDF file", "Extract its text, for example with pdftotext"},
    {0, "SQLite format 3\0"sv, "a SQLite database",
     "Export its rows, for example with `sqlite3 -json`"},
    {0, "version https://git-lfs.github.com/spec/", "a Git LFS pointer",
     "Fetch the real file with `git lfs pull`"},
};

}  // namespace

absl::Status RefuseForeignFormat(std::string_view start,
                                 std::string_view path) {
  for (const ForeignFormat& format : kForeignFormats) {
    if (format.offset < start.size() &&
        start.substr(format.offset).starts_with(format.magic)) {
      return InvalidArgument("{} is {}, not text or JSON. {}.", path,
                             format.name, format.advice);
    }
  }
  return absl::OkStatus();
}

}  // namespace lockstep
