// A job's data sources, opened, tokenized and arranged into datasets.
#pragma once

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "data/job_length.h"
#include "data/source_settings.h"
#include "data/token_cache.h"
#include "lockstep/internal/storage.pb.h"
#include "lockstep/v1/job_spec.pb.h"

namespace lockstep {

struct DataOptions {
  TextSettings text;
  int threads = 1;
  // Read token shards through, to check their ids and take their checksums.
  bool verify_shards = true;
  bool begun_by_first_release = false;
  // Gets a source's name and how far its tokenizing is. An error ends the work.
  std::function<absl::Status(const std::string& source, double fraction)>
      progress;
};

// One source, or a run of unweighted token shards, which are one stream.
struct OpenSource {
  std::string name;
  std::shared_ptr<const TokenStream> stream;
  int64_t sequences = 0;
  double weight = 1;
  int merged_sources = 0;
  std::optional<CorpusCounts> counts;  // None for token shards.
  std::vector<internal::StoredFile> files;
};

struct JobData {
  std::vector<OpenSource> train_sources;
  std::vector<OpenSource> validation_sources;
  std::optional<Dataset> train;  // Absent if the job lists no such sources.
  std::optional<Dataset> validation;
  std::optional<TextCodec> codec;  // Present if any source is text.
  // Under DPO. It starts empty, and the datasets read it.
  std::shared_ptr<ReferenceGaps> reference_gaps;
  bool has_chats = false;  // Among the training sources.
  // What the user should know, such as examples that were cut.
  std::vector<std::string> notices;
};

absl::StatusOr<JobData> OpenJobData(const v1::ResolvedJob& job,
                                    const DataOptions& options);

// If so, no sequence holds more than one document.
bool ReadsOnlyTokenShards(const v1::ResolvedJob& job);

}  // namespace lockstep
