#include "data/shard_writer.h"

#include <cstring>
#include <limits>

#include "base/durable_file.h"
#include "data/token_shard.h"

namespace lockstep {

absl::StatusOr<ShardCounts> WriteTokenShard(const Corpus& corpus,
                                            const TextCodec& codec,
                                            const std::string& path,
                                            int threads,
                                            const Progress& progress) {
  const int64_t width = codec.tokenizer->vocab_size() <= 1 << 16 ? 2 : 4;
  RETURN_IF_ERROR(CreateFolders(ParentFolder(path)));
  ASSIGN_OR_RETURN(DurableFile file, DurableFile::Create(path));
  ShardCounts counts;
  std::string buffer = LlmcHeader(0, width);
  const auto add = [&](const EncodedPiece& piece) {
    if (piece.kind != EncodedPiece::Kind::kText) {
      return InvalidArgument(
          "{}:{}: a token shard cannot hold chats or completions. Train on the "
          "file as it is.",
          corpus.paths[piece.file], piece.line);
    }
    counts.findings.Add(piece.findings, piece.file, piece.line);
    counts.empty_documents += piece.tokens.empty() ? 1 : 0;
    counts.tokens += std::ssize(piece.tokens);
    if (counts.tokens > std::numeric_limits<int32_t>::max()) {
      return InvalidArgument(
          "{}:{}: a shard holds fewer than 2^31 tokens. Tokenize fewer files "
          "at a time.",
          corpus.paths[piece.file], piece.line);
    }
    size_t at = buffer.size();
    buffer.resize(at + piece.tokens.size() * width + sizeof(MarkedToken));
    for (const MarkedToken token : piece.tokens) {
      counts.documents += (token & kStartsDocument) != 0 ? 1 : 0;
      // Little-endian, so a narrow id's spare zeros are overwritten by the
      // next.
      const MarkedToken id = token & kIdMask;
      std::memcpy(&buffer[std::exchange(at, at + width)], &id, sizeof(id));
    }
    buffer.resize(at);
    return buffer.size() < (1 << 20) ? absl::OkStatus()
                                     : file.Append(std::exchange(buffer, {}));
  };
  RETURN_IF_ERROR(EncodeCorpus(corpus, codec, threads, add, progress));
  RETURN_IF_ERROR(file.Append(buffer));
  RETURN_IF_ERROR(file.ReplaceStart(LlmcHeader(counts.tokens, width)));
  RETURN_IF_ERROR(file.Commit());
  return counts;
}

}  // namespace lockstep
