// Times loading a tokenizer and encoding a file, and prints the result as JSON.
//   tokenizer-speed FOLDER FILE THREADS

#include <atomic>
#include <cstdlib>
#include <thread>

#include "base/file.h"
#include "base/stopwatch.h"
#include "data/tokenizer/byte_tokenizer.h"
#include "data/tokenizer/tokenizer.h"

namespace lockstep {
namespace {

constexpr size_t kChunkBytes = 64 << 10;

std::vector<std::string_view> Chunks(const Tokenizer& tokenizer,
                                     std::string_view text) {
  std::vector<std::string_view> chunks;
  while (text.size() > kChunkBytes) {
    const size_t cut = tokenizer.SafeCut(text.substr(0, kChunkBytes));
    if (cut == 0) break;
    chunks.push_back(text.substr(0, cut));
    text.remove_prefix(cut);
  }
  chunks.push_back(text);
  return chunks;
}

absl::Status Measure(const std::string& folder, const std::string& path,
                     int thread_count) {
  ASSIGN_OR_RETURN(const std::string text, ReadFile(path, int64_t{1} << 32));
  Stopwatch stopwatch;
  ASSIGN_OR_RETURN(const auto tokenizer,
                   folder == "bytes"
                       ? Tokenizer::Parse(ByteTokenizerJson(), "", folder)
                       : Tokenizer::Load(folder));
  const double load_seconds = stopwatch.Lap();

  const std::vector<std::string_view> chunks = Chunks(*tokenizer, text);
  std::vector<std::vector<int32_t>> ids(chunks.size());
  std::vector<absl::Status> statuses(chunks.size());
  std::atomic<size_t> next = 0;
  std::vector<std::jthread> threads(thread_count);
  for (std::jthread& thread : threads) {
    thread = std::jthread([&] {
      Encoder encoder(tokenizer);
      for (size_t i = next++; i < chunks.size(); i = next++) {
        // Local, since neighbours in `ids` share a cache line.
        std::vector<int32_t> chunk_ids;
        statuses[i] =
            encoder.Encode(chunks[i], chunk_ids, {.continues = i > 0});
        ids[i] = std::move(chunk_ids);
      }
    });
  }
  threads.clear();
  const double encode_seconds = stopwatch.Lap();

  size_t tokens = 0;
  for (size_t i = 0; i < chunks.size(); ++i) {
    RETURN_IF_ERROR(WithContext(path, statuses[i]));
    tokens += ids[i].size();
  }
  fmt::print(
      "{{\"load_seconds\": {}, \"encode_seconds\": {}, \"tokens\": {}}}\n",
      load_seconds, encode_seconds, tokens);
  return absl::OkStatus();
}

}  // namespace
}  // namespace lockstep

int main(int argc, char** argv) {
  const int threads = argc == 4 ? std::atoi(argv[3]) : 0;
  if (threads < 1) {
    fmt::print(stderr, "Usage: tokenizer-speed FOLDER|bytes FILE THREADS\n");
    return 2;
  }
  const absl::Status status = lockstep::Measure(argv[1], argv[2], threads);
  if (!status.ok()) fmt::print(stderr, "{}\n", lockstep::MessageOf(status));
  return status.ok() ? 0 : 1;
}
