// Tokenized corpora on disk, named by their content, so that a corpus is
// tokenized once and not for each rank, attempt or job.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "data/cache_entry.h"

namespace lockstep {

struct CachedCorpus {
  CacheEntry entry;
  std::vector<std::string> checksums;  // Of each file.
  // The entry is not pruned while a copy of this lives.
  std::shared_ptr<const UniqueFd> hold;
};

// Under CacheFolder(), where only this user can read it. If another process is
// tokenizing the same corpus, this waits for its result. Before it writes an
// entry, it prunes others; see cache_pruning.h.
// Errors: those of the cache itself have Blame::kNode. FAILED_PRECONDITION,
// with nothing cached, if a file changes meanwhile.
absl::StatusOr<CachedCorpus> TokenizeCached(const Corpus& corpus,
                                            const TextCodec& codec,
                                            const RowLayout& layout,
                                            int threads,
                                            const Progress& progress);

}  // namespace lockstep
