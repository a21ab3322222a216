#include "data/token_cache.h"

#include <pwd.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>

#include "base/checksum.h"
#include "base/durable_file.h"
#include "base/environment.h"
#include "base/file_lock.h"
#include "data/example_packer.h"

namespace lockstep {
namespace {

// Part of every entry's name. Raise it when the layout or the tokens change.
constexpr int kCacheVersion = 1;

template <typename T>
std::string_view BytesOf(std::span<const T> values) {
  return {reinterpret_cast<const char*>(values.data()), values.size_bytes()};
}

// An entry is the tokens, then CorpusCounts, then a checksum of both.
class EntryWriter {
 public:
  EntryWriter(const Corpus& corpus, int64_t sequence_length, DurableFile file)
      : corpus_(corpus),
        length_(sequence_length),
        file_(std::move(file)),
        packer_(sequence_length, [this](std::span<const MarkedToken> row) {
          return Write(row);
        }) {}

  absl::Status Add(const EncodedPiece& piece) {
    const bool is_text = piece.kind == EncodedPiece::Kind::kText;
    std::span<const MarkedToken> tokens = piece.tokens;
    if (!is_text) tokens = tokens.first(std::min(tokens.size(), length_));
    const int64_t trained = std::ranges::count_if(
        tokens, [](MarkedToken t) { return (t & kTrained) != 0; });
    if (is_text ? tokens.empty() : trained == 0) {
      Note(piece, counts_.untrained);
      return absl::OkStatus();
    }
    if ((is_text ? counts_.examples : counts_.documents) > 0) {
      return InvalidArgument(
          "{}:{}: this source mixes plain documents with chats or completions. "
          "List them as separate sources.",
          corpus_.paths[piece.file], piece.line);
    }
    if (tokens.size() < piece.tokens.size()) Note(piece, counts_.cut);
    (is_text ? counts_.documents : counts_.examples) +=
        (tokens[0] & kStartsDocument) != 0 ? 1 : 0;
    counts_.chats += piece.kind == EncodedPiece::Kind::kChat ? 1 : 0;
    counts_.tokens += std::ssize(tokens);
    counts_.trained_tokens += trained;
    for (const MarkedToken token : tokens)
      counts_.largest_id =
          std::max<int64_t>(counts_.largest_id, token & kIdMask);
    return is_text ? Write(tokens) : packer_.Add(tokens);
  }

  absl::Status Commit() {
    RETURN_IF_ERROR(packer_.Finish());
    if (counts_.examples > 0) buffer_.push_back(kStartsDocument);
    RETURN_IF_ERROR(file_.Append(BytesOf<MarkedToken>(buffer_)));
    RETURN_IF_ERROR(file_.Append(BytesOf<CorpusCounts>({&counts_, 1})));
    RETURN_IF_ERROR(file_.Append(file_.checksum()));
    return file_.Commit();
  }

 private:
  static void Note(const EncodedPiece& piece, CorpusCounts::Tally& tally) {
    if (tally.count++ > 0) return;
    tally.first_file = static_cast<int64_t>(piece.file);
    tally.first_line = piece.line;
  }

  absl::Status Write(std::span<const MarkedToken> tokens) {
    buffer_.insert(buffer_.end(), tokens.begin(), tokens.end());
    if (buffer_.size() < (1 << 18)) return absl::OkStatus();
    RETURN_IF_ERROR(file_.Append(BytesOf<MarkedToken>(buffer_)));
    buffer_.clear();
    return absl::OkStatus();
  }

  const Corpus& corpus_;
  size_t length_;
  DurableFile file_;
  ExamplePacker packer_;
  std::vector<MarkedToken> buffer_;
  CorpusCounts counts_;
};

// False if the entry is missing or damaged.
bool ReadEntry(const std::string& path, CachedCorpus& cached) {
  constexpr size_t kChecksumBytes = 16;
  const auto mapping = MappedFile::Open(path);
  if (!mapping.ok() ||
      mapping->bytes().size() < sizeof(CorpusCounts) + kChecksumBytes)
    return false;
  const std::string_view body =
      mapping->bytes().substr(0, mapping->bytes().size() - kChecksumBytes);
  if (ChecksumOf(*mapping, body) != mapping->bytes().substr(body.size()))
    return false;
  const std::string_view tokens =
      body.substr(0, body.size() - sizeof(CorpusCounts));
  std::memcpy(&cached.counts, body.data() + tokens.size(),
              sizeof(CorpusCounts));
  cached.tokens = {.path = path,
                   .mapping = *mapping,
                   .tokens = tokens,
                   .width = sizeof(MarkedToken),
                   .marked = true};
  return true;
}

// A checksum of all that decides the tokens.
absl::StatusOr<std::string> EntryName(
    const Corpus& corpus, const TextCodec& codec, int64_t sequence_length,
    const std::vector<std::string>& checksums) {
  Checksum key;
  const auto add = [&](std::string_view part) {
    key.Add(fmt::format("{}:", part.size())).Add(part);
  };
  add(codec.tokenizer->fingerprint());
  add(fmt::format("{} {}", codec.tokenizer->end_of_text().value_or(-1),
                  codec.tokenizer->bos_token()));
  for (size_t i = 0; i < checksums.size(); ++i) {
    ASSIGN_OR_RETURN(const RecordReader reader,
                     RecordReader::Open(corpus.paths[i], corpus.options));
    add(checksums[i]);
    if (reader.is_plain_text()) continue;
    const FieldMap& fields = corpus.options.fields;
    for (const auto& field :
         {fields.text, fields.messages, fields.prompt, fields.completion,
          fields.instruction, fields.input, fields.output, fields.system}) {
      add(field.value_or(""));
    }
    add(fmt::format("{} {}", static_cast<int>(corpus.options.format),
                    sequence_length));
    add(codec.chat.ok() ? codec.chat->source() : "");
  }
  return fmt::format("v{}-{}", kCacheVersion, key.Hex());
}

}  // namespace

std::string CacheFolder() {
  std::string own = Variable({"LOCKSTEP_CACHE_DIR"});
  if (!own.empty()) return own;
  const std::string caches = Variable({"XDG_CACHE_HOME"});
  if (!caches.empty()) return JoinPath(caches, "lockstep");
  std::string home = Variable({"HOME"});
  const passwd* user = home.empty() ? getpwuid(getuid()) : nullptr;
  if (user != nullptr) home = user->pw_dir;
  return JoinPath(home, ".cache/lockstep");
}

absl::StatusOr<CachedCorpus> TokenizeCached(const Corpus& corpus,
                                            const TextCodec& codec,
                                            int64_t sequence_length,
                                            int threads,
                                            const Progress& progress) {
  CachedCorpus cached;
  for (const std::string& path : corpus.paths) {
    ASSIGN_OR_RETURN(const MappedFile file, MappedFile::Open(path));
    cached.checksums.push_back(ChecksumOf(file, file.bytes()));
  }
  ASSIGN_OR_RETURN(const std::string name,
                   EntryName(corpus, codec, sequence_length, cached.checksums));
  const std::string path = JoinPath(CacheFolder(), "tokens/" + name);
  if (ReadEntry(path, cached)) return cached;

  const absl::Status created = CreateFolders(ParentFolder(path));
  const absl::StatusOr<UniqueFd> lock =
      created.ok() ? WaitForLock(path + ".lock") : created;
  if (!lock.ok()) {
    return FailedPrecondition(
        "{} Set LOCKSTEP_CACHE_DIR to a folder where tokenized data can be "
        "kept.",
        MessageOf(lock.status()));
  }
  if (ReadEntry(path, cached)) return cached;
  ASSIGN_OR_RETURN(DurableFile file, DurableFile::Create(path));
  EntryWriter writer(corpus, sequence_length, std::move(file));
  RETURN_IF_ERROR(EncodeCorpus(
      corpus, codec, threads,
      [&](const EncodedPiece& piece) { return writer.Add(piece); }, progress));
  RETURN_IF_ERROR(writer.Commit());
  if (ReadEntry(path, cached)) return cached;
  return DataLoss(
      "{} does not read back as it was written. Check that disk, or set "
      "LOCKSTEP_CACHE_DIR.",
      path);
}

}  // namespace lockstep
