#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "data/cache_entry.h"
#include "data/record_layout.h"
#include "lockstep/internal/storage.pb.h"

namespace lockstep {

// One source, or a run of unweighted token shards, which are one stream.
struct OpenSource {
  // Token shards are one document, whose hash is only of its size, since not
  // every rank reads them through.
  absl::StatusOr<std::vector<TokenRecord>> ReadRecords() const;
  // The sequences of some of its records.
  std::shared_ptr<const TokenStream> StreamOf(
      const std::vector<TokenRecord>& records, int64_t length) const;

  std::string name;
  // All of it, with any records that are held out.
  std::shared_ptr<const TokenStream> stream;
  int64_t sequences = 0;
  double weight = 1;
  int merged_sources = 0;
  RecordLayout layout = RecordLayout::kEndToEnd;
  // Token shards have neither.
  std::optional<CorpusCounts> counts;
  std::optional<RecordIndex> index;
  std::vector<internal::StoredFile> files;
  std::shared_ptr<const UniqueFd> cache_hold;  // See CachedCorpus.
};

}  // namespace lockstep
