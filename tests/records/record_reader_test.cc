#include "data/records/record_reader.h"

#include <zlib.h>
#include <zstd.h>

#include <algorithm>

#include "base/json.h"
#include "base/random.h"
#include "base/text.h"
#include "base/text_decoder.h"
#include "data/jinja/python_string.h"
#include "tests/support/files.h"
#include "tests/support/status_matchers.h"

namespace lockstep {
namespace {

using ::testing::ElementsAre;
using ::testing::IsEmpty;

std::string Gzip(std::string bytes) {
  z_stream stream = {};
  deflateInit2(&stream, 1, Z_DEFLATED, MAX_WBITS + 16, 8, Z_DEFAULT_STRATEGY);
  std::string packed(deflateBound(&stream, bytes.size()), '\0');
  stream.next_in = reinterpret_cast<Bytef*>(bytes.data());
  stream.avail_in = bytes.size();
  stream.next_out = reinterpret_cast<Bytef*>(packed.data());
  stream.avail_out = packed.size();
  EXPECT_EQ(deflate(&stream, Z_FINISH), Z_STREAM_END);
  packed.resize(stream.total_out);
  deflateEnd(&stream);
  return packed;
}

std::string Zstd(const std::string& bytes) {
  std::string packed(ZSTD_compressBound(bytes.size()), '\0');
  packed.resize(ZSTD_compress(packed.data(), packed.size(), bytes.data(),
                              bytes.size(), 1));
  return packed;
}

std::string Utf16(std::string_view text, bool big_endian) {
  std::string bytes;
  const auto add = [&](char32_t unit) {
    bytes += static_cast<char>(unit >> (big_endian ? 8 : 0));
    bytes += static_cast<char>(unit >> (big_endian ? 0 : 8));
  };
  add(0xFEFF);
  while (!text.empty()) {
    const char32_t code = TakeCharacter(text).code;
    if (code > 0xFFFF) add(0xD7C0 + (code >> 10));
    add(code > 0xFFFF ? 0xDC00 + (code & 0x3FF) : code);
  }
  return bytes;
}

// Dense in what a chunk boundary can split.
std::string AwkwardText(uint64_t seed, size_t size) {
  constexpr std::string_view kParts[] = {"a",  "é",  "日",  "😀",
                                         "\r", "\n", "\r\n"};
  Random random(seed);
  std::string text;
  while (text.size() < size) text += kParts[random.Between(0, 6)];
  return text;
}

class RecordReaderTest : public ::testing::Test {
 protected:
  absl::StatusOr<std::vector<RawRecord>> Read(
      std::string_view name, std::string_view bytes,
      const RecordOptions& options = {}) {
    ASSIGN_OR_RETURN(RecordReader reader,
                     RecordReader::Open(folder_.Write(name, bytes), options));
    std::vector<RawRecord> records;
    for (double before = 0;; before = reader.progress()) {
      ASSIGN_OR_RETURN(std::optional<RawRecord> record, reader.Next());
      EXPECT_GE(reader.progress(), before);
      if (!record) break;
      EXPECT_EQ(record->is_plain_text, reader.is_plain_text());
      records.push_back(*std::move(record));
    }
    EXPECT_EQ(reader.progress(), 1);
    return records;
  }

  // Each record as "line:bytes".
  std::vector<std::string> Lines(std::string_view name, std::string_view bytes,
                                 const RecordOptions& options = {}) {
    std::vector<std::string> lines;
    for (const RawRecord& record : ValueOf(Read(name, bytes, options))) {
      lines.push_back(fmt::format("{}:{}", record.line, record.bytes));
    }
    return lines;
  }

  std::string Text(std::string_view bytes) {
    std::string text;
    for (const RawRecord& piece : ValueOf(Read("a.txt", bytes))) {
      EXPECT_EQ(TextBytes(piece.bytes), piece.bytes.size());
      EXPECT_LT(piece.bytes.size(), 2 * RecordReader::kPieceBytes);
      EXPECT_EQ(piece.line, 1 + std::count(text.begin(), text.end(), '\n'));
      text += piece.bytes;
    }
    return text;
  }

  TempFolder folder_;
};

TEST_F(RecordReaderTest, StreamsTextAsNormalizeTextGivesIt) {
  for (uint64_t seed = 0; seed < 2; ++seed) {
    const std::string text = AwkwardText(seed, 1'400'000);
    const std::string want = ValueOf(NormalizeText(text, "a.txt"));
    EXPECT_TRUE(Text("\xEF\xBB\xBF" + text) == want);
    EXPECT_TRUE(Text(Utf16(text, seed == 0)) == want);
  }
}

TEST_F(RecordReaderTest, JoinsALineEndOrCharacterThatAChunkSplits) {
  for (size_t short_by = 1; short_by <= 5; ++short_by) {
    const std::string start(ByteStream::kChunkBytes - short_by, 'a');
    EXPECT_TRUE(Text(start + "😀\r\n") == start + "😀\n");
    const std::string half = start.substr(ByteStream::kChunkBytes / 2);
    EXPECT_TRUE(Text(Utf16(half + "😀\r\n", false)) == half + "😀\n");
  }
}

TEST_F(RecordReaderTest, NamesTheLineOfBytesThatAreNotText) {
  const std::string lines(300'000, '\n');
  EXPECT_TRUE(FailsWith(Read("a.txt", lines + "\r\ncaf\xE9 x"),
                        {"a.txt:300002:", "0xE9", "UTF-8"}));
  EXPECT_TRUE(
      FailsWith(Read("a.txt", std::string("a\nb\0", 4)), {"a.txt:2:", "0x00"}));
  EXPECT_TRUE(FailsWith(Read("a.txt", "a\xE6\x97"), {"a.txt:1:", "0xE6"}));
  EXPECT_TRUE(FailsWith(Read("a.txt", Utf16("\n", true) + "\xD8\x3D"),
                        {"a.txt:2:", "UTF-16"}));
}

TEST_F(RecordReaderTest, ReadsEveryCompressedMemberWhateverTheName) {
  const std::string a = ValueOf(NormalizeText(AwkwardText(3, 900'000), "a"));
  EXPECT_TRUE(Text(Gzip(a) + Gzip("") + Gzip("b") + std::string(9, '\0')) ==
              a + "b");
  const std::string skippable("\x50\x2A\x4D\x18\x01\0\0\0x", 9);
  EXPECT_TRUE(Text(skippable + Zstd(a) + Zstd("") + Zstd("b")) == a + "b");
  const std::string exact(ByteStream::kChunkBytes, 'a');
  EXPECT_TRUE(Text(Gzip(exact)) == exact);
  EXPECT_TRUE(Text(Zstd(exact)) == exact);
}

TEST_F(RecordReaderTest, NoticesCompressedDataCutAnywhere) {
  const std::string text = AwkwardText(4, 100);
  for (const std::string& member : {Gzip(text), Zstd(text)}) {
    for (size_t size = 1; size < member.size(); ++size) {
      EXPECT_TRUE(FailsWith(Read("a.z", member + member.substr(0, size)),
                            {"a.z", "truncated"}));
    }
    EXPECT_TRUE(FailsWith(Read("a.z", member + "garbage"), {"a.z", "damaged"}));
  }
}

TEST_F(RecordReaderTest, SplitsJsonLinesAndCountsBlankOnes) {
  EXPECT_THAT(Lines("a.JSONL.gz", Gzip("\xEF\xBB\xBF{\"a\": \"}\\\"\\\\\"}\r\n"
                                       "\r\n \n\xEF\xBB\xBF{\"b\": [{}]}")),
              ElementsAre(R"(1:{"a": "}\"\\"})", R"(4:{"b": [{}]})"));
}

TEST_F(RecordReaderTest, SplitsAnArraySpreadOverLines) {
  EXPECT_THAT(Lines("a.json", Utf16("[\n {\n  \"a\": 1\n }, {}\n]\n", false)),
              ElementsAre("2:{\n  \"a\": 1\n }", "4:{}"));
}

TEST_F(RecordReaderTest, GivesNoRecordsForAnEmptyFile) {
  EXPECT_THAT(Lines("a.txt", ""), IsEmpty());
  EXPECT_THAT(Lines("a.jsonl", "\n"), IsEmpty());
  EXPECT_THAT(Lines("a.json", "[]"), IsEmpty());
}

TEST_F(RecordReaderTest, KeepsRecordsWholeAcrossChunks) {
  constexpr std::string_view kParts[] = {"\\\\", "\\\"", "{", "]", "é"};
  Random random(5);
  std::vector<std::string> want;
  std::string file;
  for (int line = 1; line <= 300; ++line) {
    std::string record = R"({"text": ")";
    for (int64_t i = line == 9 ? 1'500'000 : random.Between(0, 4000); i > 0;
         --i) {
      record += kParts[random.Between(0, 4)];
    }
    record += "\"}";
    want.push_back(fmt::format("{}:{}", line, record));
    file += record + "\n";
  }
  EXPECT_TRUE(Lines("a.ndjson", file) == want);
}

TEST_F(RecordReaderTest, BlamesTheLineOfABrokenRecord) {
  const std::pair<std::string, std::string> cases[] = {
      {"{\"a\": 1\n{}\n{}", "still open when another object starts on line 3"},
      {R"({"a": [1)", "still open when the file ends"},
      {"{\"a\": \"b\nc\"}", "a string is still open"},
      {"text", "found 't'"},
      {"```json", "a Markdown fence"},
      {"// My data", "a comment"},
      {"[{}, {}", "closing ]"},
      {"{\"a\": " + std::string(100'000, '['), "more than 64 levels"}};
  for (const auto& [second, what] : cases) {
    EXPECT_TRUE(
        FailsWith(Read("a.jsonl", "{}\n" + second), {"a.jsonl:2:", what}));
  }
}

TEST_F(RecordReaderTest, RefusesARecordOverTheLimit) {
  std::string file = Zstd(R"({"text": ")");
  const std::string member = Zstd(std::string(1 << 20, 'a'));
  for (int i = 0; i < 10'000; ++i) file += member;
  EXPECT_TRUE(FailsWith(Read("a.jsonl", file), {"a.jsonl:1:", "64", "MiB"}));
}

TEST_F(RecordReaderTest, KeepsReturningAnError) {
  RecordReader reader =
      ValueOf(RecordReader::Open(folder_.Write("a.jsonl", "x\n{}"), {}));
  EXPECT_TRUE(FailsWith(reader.Next(), {"found 'x'"}));
  EXPECT_TRUE(FailsWith(reader.Next(), {"found 'x'"}));
}

TEST_F(RecordReaderTest, SaysHowToSaveAWorkbook) {
  EXPECT_TRUE(FailsWith(RecordReader::Open(folder_.Write("a.XLSX", "PK"), {}),
                        {"a.XLSX", "as CSV"}));
}

TEST_F(RecordReaderTest, SaysHowToConvertOtherFormats) {
  EXPECT_TRUE(
      FailsWith(Read("a", std::string("ARROW1\0\0", 8)), {"a:1:", ".arrow"}));
  EXPECT_TRUE(FailsWith(
      Read("a.gz", Gzip(std::string(257, 'a') + std::string("ustar\0", 6))),
      {"a.gz:1:", "unpacked"}));
  EXPECT_TRUE(
      FailsWith(Read("a.txt", "version https://git-lfs.github.com/spec/v1"),
                {"git lfs pull"}));
  EXPECT_EQ(Text("PAR1 is a gene."), "PAR1 is a gene.");
}

TEST_F(RecordReaderTest, ReadsTablesAndSurvivesTheirDamage) {
  const std::string parquet =
      Contents(SourcePath("tests/golden/squares.parquet"));
  const std::vector<RawRecord> rows = ValueOf(Read("a.parquet", parquet));
  ASSERT_EQ(rows.size(), 100);
  EXPECT_EQ(Json::parse(rows[99].bytes)["text"], "99 squared is 9801.");
  EXPECT_FALSE(Read("a.parquet", parquet.substr(0, parquet.size() / 2)).ok());

  const std::vector<RawRecord> cells =
      ValueOf(Read("a.csv", "id,text\r\n1,\"a,\n\"\"b\"\"\"\r\n"));
  ASSERT_EQ(cells.size(), 1);
  EXPECT_EQ(Json::parse(cells[0].bytes)["text"], "a,\n\"b\"");
  EXPECT_FALSE(Read("a.csv", "id,text\n1,\"open").ok());
}

TEST_F(RecordReaderTest, DoesNotTakeJsonOrATableForProseUnlessTold) {
  const std::string json = R"([{"a": 1}])";
  EXPECT_TRUE(FailsWith(Read("a.txt", json), {"holds JSON", "format"}));
  EXPECT_THAT(Lines("a.csv", "a,b", {.format = RecordFormat::kText}),
              ElementsAre("1:a,b"));
  EXPECT_THAT(Lines("a.json", json, {.format = RecordFormat::kText}),
              ElementsAre("1:" + json));
  EXPECT_THAT(Lines("a.txt", json, {.fields = {.text = "a"}}),
              ElementsAre(R"(1:{"a": 1})"));
  EXPECT_EQ(Text("[Enter {\"the\" king}]"), "[Enter {\"the\" king}]");
}

TEST_F(RecordReaderTest, NamesAFileThatCannotBeOpened) {
  EXPECT_TRUE(
      FailsWith(RecordReader::Open(folder_.Path("gone"), {}), {"gone"}));
}

}  // namespace
}  // namespace lockstep
