#include "data/token_cache.h"

#include "base/cache_folder.h"
#include "base/checksum.h"
#include "base/file_lock.h"
#include "base/file_stamp.h"
#include "data/cache_pruning.h"
#include "data/jinja/value_printer.h"

namespace lockstep {
namespace {

// Part of every entry's name. Raise it when the layout or the tokens change,
// and in the second case kReadingVersion too.
constexpr int kCacheVersion = 3;

// What the files held and were at one moment.
struct FileStates {
  static absl::StatusOr<FileStates> Of(const std::vector<std::string>& paths) {
    FileStates states;
    for (const std::string& path : paths) {
      states.stamps.push_back(FileStamp::Of(path));
      ASSIGN_OR_RETURN(const InputFile file, InputFile::Open(path));
      ASSIGN_OR_RETURN(states.checksums.emplace_back(),
                       ChecksumOf(file, file.whole()));
    }
    return states;
  }

  // A stamp misses a change within its clock's tick, and a checksum one that
  // was undone.
  absl::Status CheckUnchanged(const std::vector<std::string>& paths) const {
    for (size_t i = 0; i < paths.size(); ++i) {
      const absl::StatusOr<FileStates> now = Of({paths[i]});
      if (now.ok() && now->stamps[0] == stamps[i] &&
          now->checksums[0] == checksums[i])
        continue;
      return FailedPrecondition(
          "{} changed while it was being tokenized. Start the job again once "
          "it is complete.",
          paths[i]);
    }
    return absl::OkStatus();
  }

  std::vector<std::optional<FileStamp>> stamps;
  std::vector<std::string> checksums;
};

struct EntryKeys {
  std::string name;  // A checksum of all that decides the tokens.
  // The same with the files' paths for their contents, so that edits keep it.
  std::string origin;
};

absl::StatusOr<EntryKeys> KeysOfEntry(
    const Corpus& corpus, const TextCodec& codec, const RowLayout& layout,
    const std::vector<std::string>& checksums) {
  Checksum key;
  Checksum origin;
  const auto add_to = [](Checksum& checksum, std::string_view part) {
    checksum.Add(fmt::format("{}:", part.size())).Add(part);
  };
  const auto add = [&](std::string_view part) {
    add_to(key, part);
    add_to(origin, part);
  };
  add(codec.tokenizer->fingerprint());
  add(fmt::format("{} {}", codec.tokenizer->end_of_text().value_or(-1),
                  codec.tokenizer->bos_token()));
  if (corpus.max_records < INT64_MAX)
    add(fmt::format("{} records", corpus.max_records));
  if (corpus.options.holds_pairs)
    add(fmt::format("pairs {} {}", corpus.options.fields.chosen.value_or(""),
                    corpus.options.fields.rejected.value_or("")));
  for (size_t i = 0; i < checksums.size(); ++i) {
    ASSIGN_OR_RETURN(const RecordReader reader,
                     RecordReader::Open(corpus.paths[i], corpus.options));
    add_to(key, checksums[i]);
    add_to(origin, RealPath(corpus.paths[i]));
    if (reader.is_plain_text()) continue;
    if (IsTableName(corpus.paths[i]))
      add(ExtensionOf(corpus.paths[i]) + corpus.options.separator);
    const FieldMap& fields = corpus.options.fields;
    for (const auto& field :
         {fields.text, fields.messages, fields.prompt, fields.completion,
          fields.instruction, fields.input, fields.output, fields.system}) {
      add(field.value_or(""));
    }
    add(fmt::format("{} {} {} {}", static_cast<int>(corpus.options.format),
                    layout.sequence_length, layout.drops_long_examples,
                    corpus.options.skips_bad_records));
    // The findings then quote an error, which names its file.
    if (corpus.options.skips_bad_records) add(corpus.paths[i]);
    add(PrintJson(codec.template_variables).value_or(""));
    if (!codec.chat.ok()) continue;
    for (const auto& [name, source] : codec.chat->sources()) {
      add(name);
      add(source.text);
    }
  }
  return EntryKeys{fmt::format("v{}-{}", kCacheVersion, key.Hex()),
                   origin.Hex()};
}

}  // namespace

absl::StatusOr<CachedCorpus> TokenizeCached(const Corpus& corpus,
                                            const TextCodec& codec,
                                            const RowLayout& layout,
                                            int threads,
                                            const Progress& progress) {
  ASSIGN_OR_RETURN(const FileStates files, FileStates::Of(corpus.paths));
  ASSIGN_OR_RETURN(const EntryKeys keys,
                   KeysOfEntry(corpus, codec, layout, files.checksums));
  const std::string path = JoinPath(CacheFolder(), "tokens/" + keys.name);
  const auto open_entry = [&]() -> absl::StatusOr<CachedCorpus> {
    ASSIGN_OR_RETURN(UniqueFd hold, HoldFile(path));
    ASSIGN_OR_RETURN(CacheEntry entry, CacheEntry::Read(path));
    NoteCacheUse(path, keys.origin);
    return CachedCorpus{std::move(entry), files.checksums,
                        std::make_shared<const UniqueFd>(std::move(hold))};
  };
  absl::StatusOr<CachedCorpus> cached = open_entry();
  if (cached.ok()) return cached;

  RETURN_IF_ERROR(AsCacheFault(CreatePrivateCacheFolder(ParentFolder(path))));
  const absl::StatusOr<UniqueFd> lock = WaitForLock(path + ".lock");
  RETURN_IF_ERROR(AsCacheFault(lock.status()));
  RETURN_IF_ERROR(AsCacheFault(MakePrivate(path + ".lock")));
  cached = open_entry();
  if (cached.ok()) return cached;
  RETURN_IF_ERROR(
      PruneTokenCache(ParentFolder(path), kCacheVersion, keys.origin));
  absl::StatusOr<DurableFile> file = DurableFile::Create(path);
  RETURN_IF_ERROR(AsCacheFault(file.status()));
  RETURN_IF_ERROR(AsCacheFault(MakePrivate(path + ".partial")));
  CacheEntryWriter writer(corpus, layout, *std::move(file));
  const absl::Status encoded = EncodeCorpus(
      corpus, codec, threads,
      [&](const EncodedPiece& piece) { return writer.Add(piece); }, progress);
  // First, since a file that is half written also fails to parse.
  if (!absl::IsCancelled(encoded))
    RETURN_IF_ERROR(files.CheckUnchanged(corpus.paths));
  RETURN_IF_ERROR(encoded);
  RETURN_IF_ERROR(writer.Commit());
  cached = open_entry();
  RETURN_IF_ERROR(AsCacheFault(cached.status()));
  return cached;
}

}  // namespace lockstep
