// Models and datasets from the Hugging Face Hub, kept in the cache that
// transformers uses.
#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <string_view>

#include "absl/time/time.h"
#include "base/status.h"
#include "hub/hub_client.h"

namespace lockstep {

// Both callbacks may be empty, and run on the calling thread.
struct HubOptions {
  // Without them, only the config, tokenizer and chat-template files come.
  bool weights = true;
  // Called often while a file arrives, and never for one that is cached.
  std::function<void(std::string_view file, int64_t done_bytes,
                     int64_t total_bytes)>
      progress;
  // Asked at least once a second while waiting.
  std::function<bool()> cancelled;
  // A request with no answer is tried three more times, the pause doubling each
  // time.
  absl::Duration retry_pause = absl::Seconds(1);
  // How long to wait for a Hub that says it is busy. Its limits come in windows
  // of five minutes.
  absl::Duration patience = absl::Seconds(330);
};

// Returns the snapshot folder of `repo`, which is ORG/NAME or
// ORG/NAME@REVISION, after fetching what the cache lacks. If the Hub cannot be
// reached, a cached snapshot will do. docs/tokenizers.md lists the environment
// variables that are read.
// Threading: any number of threads and processes may ask for the same model.
// Errors: INVALID_ARGUMENT for a bad name, NOT_FOUND, PERMISSION_DENIED for a
// gated model or a bad token, FAILED_PRECONDITION without safetensors weights,
// UNAVAILABLE, DATA_LOSS, CANCELLED. A later call resumes where this one ended.
// Those of this machine's cache have Blame::kNode.
absl::StatusOr<std::string> DownloadModel(const std::string& repo,
                                          const HubOptions& options);

// ORG/NAME@COMMIT, from the folder that DownloadModel gave for `repo`.
std::string PinnedName(const std::string& repo, const std::string& snapshot);

// DownloadModel's work for a dataset, in two parts: its commit and files, and
// then the path of one file of ORG/NAME@COMMIT.
absl::StatusOr<RepoListing> ListDataset(const std::string& repo,
                                        const HubOptions& options);
absl::StatusOr<std::string> DownloadDatasetFile(const std::string& snapshot,
                                                const std::string& name,
                                                const HubOptions& options);

}  // namespace lockstep
