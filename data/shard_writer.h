#pragma once

#include <string>

#include "data/corpus_encoder.h"
#include "data/finding_log.h"

namespace lockstep {

struct ShardCounts {
  int64_t tokens = 0;
  int64_t documents = 0;
  int64_t empty_documents = 0;  // Left out.
  FindingLog findings;
};

// Writes the corpus's documents in llm.c's layout, each followed by the
// end-of-text token. The file appears only once it is whole. Chats are refused,
// since a shard cannot say which tokens are trained.
absl::StatusOr<ShardCounts> WriteTokenShard(const Corpus& corpus,
                                            const TextCodec& codec,
                                            const std::string& path,
                                            int threads,
                                            const Progress& progress);

}  // namespace lockstep
