// One tokenized corpus as a file: its tokens, its findings, CorpusCounts, and a
// checksum of all those.
#pragma once

#include <string>
#include <vector>

#include "base/durable_file.h"
#include "data/corpus_encoder.h"
#include "data/example_packer.h"
#include "data/finding_log.h"

namespace lockstep {

// How examples and documents become sequences.
struct RowLayout {
  int64_t sequence_length = 0;
  bool packing = true;
  bool drops_long_examples = false;
};

// What a corpus turned out to hold. It is stored as it lies in memory.
struct CorpusCounts {
  int64_t documents = 0;
  int64_t examples = 0;  // Those that are kept.
  int64_t chats = 0;     // Of the examples.
  int64_t tokens = 0;    // Without padding.
  int64_t trained_tokens = 0;
  int64_t largest_id = 0;
  int64_t too_long = 0;   // Longer than a sequence, and so cut or left out.
  int64_t untrained = 0;  // Left out: no trained token within a sequence.
  int64_t bad = 0;        // Left out: refused, or not readable.
  int64_t findings_bytes = 0;
};

struct CacheEntry {
  // An error if the file is missing or damaged.
  static absl::StatusOr<CacheEntry> Read(const std::string& path);

  // Packed documents run end to end. Everything else is in rows of the sequence
  // length, with one token after the last row.
  TokenFile tokens;
  CorpusCounts counts;
  FindingLog findings;
};

// Gives the error of a cache that cannot be written its advice and
// Blame::kNode.
absl::Status AsCacheFault(const absl::Status& status);

// Ownership: borrows the corpus.
class CacheEntryWriter {
 public:
  CacheEntryWriter(const Corpus& corpus, const RowLayout& layout,
                   DurableFile file);
  CacheEntryWriter(const CacheEntryWriter&) = delete;

  absl::Status Add(const EncodedPiece& piece);
  absl::Status Commit();

 private:
  // The tokens of `piece` that are kept.
  std::span<const MarkedToken> Admit(const EncodedPiece& piece);
  void Note(const EncodedPiece& piece, std::string what);
  absl::Status PadRow();
  absl::Status Write(std::span<const MarkedToken> tokens);

  const Corpus& corpus_;
  const RowLayout layout_;
  DurableFile file_;
  const int64_t row_length_;  // A pair has a row to itself, of two sequences.
  ExamplePacker packer_;
  std::vector<MarkedToken> kept_;
  std::vector<MarkedToken> buffer_;
  int64_t written_ = 0;  // Tokens, with those in `buffer_`.
  CorpusCounts counts_;
  FindingLog findings_;
};

}  // namespace lockstep
