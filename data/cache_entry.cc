#include "data/cache_entry.h"

#include <algorithm>

namespace lockstep {
namespace {

template <typename T>
std::string_view BytesOf(std::span<const T> values) {
  return {reinterpret_cast<const char*>(values.data()), values.size_bytes()};
}

int64_t CountTrained(std::span<const MarkedToken> tokens) {
  return std::ranges::count_if(
      tokens, [](MarkedToken token) { return (token & kTrained) != 0; });
}

}  // namespace

absl::StatusOr<CacheEntry> CacheEntry::Read(const std::string& path) {
  constexpr int64_t kChecksumBytes = 16;
  ASSIGN_OR_RETURN(const InputFile file, InputFile::Open(path));
  const int64_t counts_end = file.size() - kChecksumBytes;
  const int64_t counts_begin = counts_end - int64_t{sizeof(CorpusCounts)};
  if (counts_begin < 0) return DataLoss("{} is truncated.", path);
  ASSIGN_OR_RETURN(const std::string stored,
                   file.Read({counts_end, file.size()}));
  ASSIGN_OR_RETURN(const std::string found, ChecksumOf(file, {0, counts_end}));
  if (found != stored) return DataLoss("{} does not match its checksum.", path);
  CacheEntry entry;
  RETURN_IF_ERROR(file.Read({counts_begin, counts_end}, &entry.counts));
  const int64_t tokens_end = counts_begin - entry.counts.findings_bytes;
  ASSIGN_OR_RETURN(const std::string findings,
                   file.Read({tokens_end, counts_begin}));
  ASSIGN_OR_RETURN(entry.findings, FindingLog::Parse(findings));
  entry.tokens = {file, {0, tokens_end}, sizeof(MarkedToken), /*marked=*/true};
  return entry;
}

absl::Status AsCacheFault(const absl::Status& status) {
  if (status.ok()) return status;
  return WithBlame(Blame::kNode,
                   FailedPrecondition("{} Set LOCKSTEP_CACHE_DIR to a folder "
                                      "where tokenized data can be kept.",
                                      MessageOf(status)));
}

CacheEntryWriter::CacheEntryWriter(const Corpus& corpus,
                                   const RowLayout& layout, DurableFile file)
    : corpus_(corpus),
      layout_(layout),
      file_(std::move(file)),
      row_length_(layout.sequence_length *
                  (corpus.options.holds_pairs ? 2 : 1)),
      packer_(row_length_, layout.packing && !corpus.options.holds_pairs,
              [this](std::span<const MarkedToken> row) { return Write(row); }) {
}

absl::Status CacheEntryWriter::Add(const EncodedPiece& piece) {
  findings_.Add(piece.findings, piece.file, piece.line);
  const std::span<const MarkedToken> tokens = Admit(piece);
  if (tokens.empty()) return absl::OkStatus();
  const bool is_text = piece.kind == EncodedPiece::Kind::kText;
  if ((is_text ? counts_.examples : counts_.documents) > 0) {
    return InvalidArgument(
        "{}: this source mixes plain documents with chats or completions. "
        "List them as separate sources.",
        PlaceOfRecord(corpus_.paths[piece.file], piece.line));
  }
  const bool starts = (tokens[0] & kStartsDocument) != 0;
  (is_text ? counts_.documents : counts_.examples) += starts ? 1 : 0;
  counts_.chats += piece.kind == EncodedPiece::Kind::kChat ? 1 : 0;
  counts_.tokens += std::ssize(tokens);
  counts_.trained_tokens += CountTrained(tokens);
  for (const MarkedToken token : tokens)
    counts_.largest_id = std::max<int64_t>(counts_.largest_id, token & kIdMask);
  if (!is_text) return packer_.Add(tokens);
  if (starts && !layout_.packing) RETURN_IF_ERROR(PadRow());
  return Write(tokens);
}

std::span<const MarkedToken> CacheEntryWriter::Admit(
    const EncodedPiece& piece) {
  if (piece.kind == EncodedPiece::Kind::kSkipped) {
    ++counts_.bad;
    return {};
  }
  const int64_t length = layout_.sequence_length;
  const bool is_text = piece.kind == EncodedPiece::Kind::kText;
  std::span<const MarkedToken> tokens = piece.tokens;
  bool too_long = false;
  bool trains = !tokens.empty();
  if (!is_text) {
    kept_.clear();
    for (const auto sequence : {tokens.first(piece.rejected_begin),
                                tokens.subspan(piece.rejected_begin)}) {
      const auto start =
          sequence.first(std::min<size_t>(length, sequence.size()));
      too_long = too_long || start.size() < sequence.size();
      trains = trains && (start.empty() || CountTrained(start) > 0);
      kept_.insert(kept_.end(), start.begin(), start.end());
    }
    tokens = kept_;
  }
  const bool dropped = too_long && layout_.drops_long_examples;
  if (!dropped && !trains) {
    ++counts_.untrained;
    Note(piece,
         is_text
             ? "with no text, and left out"
             : fmt::format(
                   "with nothing to train in the first {} tokens, and left out",
                   length));
    return {};
  }
  if (too_long) {
    ++counts_.too_long;
    Note(piece, fmt::format("longer than the sequence length of {}, and {}",
                            length, dropped ? "left out" : "cut to it"));
  }
  return dropped ? tokens.first(0) : tokens;
}

void CacheEntryWriter::Note(const EncodedPiece& piece, std::string what) {
  findings_.Add({{Finding::Kind::kNotice, std::move(what)}}, piece.file,
                piece.line);
}

absl::Status CacheEntryWriter::Commit() {
  RETURN_IF_ERROR(packer_.Finish());
  if (counts_.examples > 0 || (!layout_.packing && written_ > 0)) {
    RETURN_IF_ERROR(PadRow());
    buffer_.push_back(kStartsDocument);
  }
  const std::string findings = findings_.Serialize();
  counts_.findings_bytes = std::ssize(findings);
  for (const std::string_view part :
       {BytesOf<MarkedToken>(buffer_), std::string_view(findings),
        BytesOf<CorpusCounts>({&counts_, 1})})
    RETURN_IF_ERROR(AsCacheFault(file_.Append(part)));
  RETURN_IF_ERROR(AsCacheFault(file_.Append(file_.checksum())));
  return AsCacheFault(file_.Commit());
}

absl::Status CacheEntryWriter::PadRow() {
  return Write(
      std::vector(RoundUp(written_, row_length_) - written_, kStartsDocument));
}

absl::Status CacheEntryWriter::Write(std::span<const MarkedToken> tokens) {
  constexpr size_t kBufferTokens = 1 << 18;
  written_ += std::ssize(tokens);
  if (buffer_.size() + tokens.size() < kBufferTokens) {
    buffer_.insert(buffer_.end(), tokens.begin(), tokens.end());
    return absl::OkStatus();
  }
  RETURN_IF_ERROR(AsCacheFault(file_.Append(BytesOf<MarkedToken>(buffer_))));
  buffer_.clear();
  return AsCacheFault(file_.Append(BytesOf(tokens)));
}

}  // namespace lockstep
