// Tokenized corpora on disk, named by their content, so that a corpus is
// tokenized once and not for each rank, attempt or job.
#pragma once

#include <string>
#include <vector>

#include "data/corpus_encoder.h"

namespace lockstep {

// What a corpus turned out to hold. It is stored as it lies in memory.
struct CorpusCounts {
  // Records that met one fate, and where the first of them is.
  struct Tally {
    int64_t count = 0;
    int64_t first_file = 0;
    int64_t first_line = 0;
  };

  int64_t documents = 0;
  int64_t examples = 0;  // Those that are kept.
  int64_t chats = 0;     // Of the examples.
  int64_t tokens = 0;    // Without padding.
  int64_t trained_tokens = 0;
  int64_t largest_id = 0;
  Tally cut;        // Longer than a sequence; the start is kept.
  Tally untrained;  // Left out: empty, or with no trained token within a
                    // sequence.
};

struct CachedCorpus {
  // Documents run end to end. Examples are packed into rows of the sequence
  // length, with one token after the last row.
  TokenFile tokens;
  CorpusCounts counts;
  std::vector<std::string> checksums;  // Of each file.
};

// LOCKSTEP_CACHE_DIR, or else a folder in the user's cache.
std::string CacheFolder();

// Under CacheFolder(). If another process
// is tokenizing the same corpus, this waits for its result.
absl::StatusOr<CachedCorpus> TokenizeCached(const Corpus& corpus,
                                            const TextCodec& codec,
                                            int64_t sequence_length,
                                            int threads,
                                            const Progress& progress);

}  // namespace lockstep
