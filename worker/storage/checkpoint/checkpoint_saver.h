#pragma once

#include <atomic>
#include <functional>
#include <future>
#include <span>
#include <string>

#include "worker/control/save_protocol.h"
#include "worker/storage/checkpoint/checkpoint.h"
#include "worker/storage/metrics/metrics_file.h"
#include "worker/storage/output_folder.h"

namespace lockstep {

// Saves a gang's checkpoints while it trains, one at a time: each rank copies
// its share and writes it on a thread, and rank 0 then publishes and prunes.
// The caller gathers the ranks' statuses between steps, for Advance.
// Threading: all ranks call the same methods in the same order, but for the
// constructor, Reserve and has_new_status.
// Errors: a save that fails is dropped with a notice, unless it is the last one
// or the third in a row. The rank at fault then gets FAILED_PRECONDITION, and
// the others UNAVAILABLE.
class CheckpointSaver {
 public:
  struct Options {
    int rank = 0;
    int workers = 1;
    int keep = 1;
    int keep_best = 0;
    AttemptClaim claim;
    // How many sequences the job has taken once a step has ended.
    std::function<int64_t(int step)> sequences_through;
    // Rank 0 alone has these two.
    const OutputFolder* output = nullptr;
    MetricsFile* metrics = nullptr;
    // Told when this rank starts and stops waiting for the disk.
    std::function<void(bool waiting)> on_disk_wait;
    // Both are called on any thread.
    std::function<void(const std::string&)> notify;
    std::function<void(int step)> on_saved;
  };

  static absl::StatusOr<std::unique_ptr<CheckpointSaver>> Create(
      Trainer& trainer, Device& device, Options options);

  // Takes memory for the copy, if the machine can spare it for all its workers.
  // Without it, training waits while this rank writes.
  void Reserve(Device& device);

  // Whether its status has changed since it was last taken. Any thread may ask.
  bool has_new_status() const { return has_new_status_; }
  SaveStatus TakeStatus();
  // Goes on with the save in flight, given every rank's status.
  absl::Status Advance(std::span<const SaveStatus> statuses);

  // Those whose saves were dropped. The same on every rank.
  const std::vector<int>& dropped_steps() const {
    return protocol_.dropped_steps();
  }

  std::string attempt_folder() const { return options_.claim.folder(); }

  absl::Status CompareWeights(int step);
  // Waits for the save before it, if that is still going.
  absl::Status Begin(int step);
  // Waits for the save in flight, if any.
  absl::Status Finish();
  absl::Status SaveLast(int step);
  // Waits for the files that this rank is writing, and for no other rank.
  void AwaitFiles() const {
    if (task_.valid()) task_.wait();
  }

 private:
  CheckpointSaver(Trainer& trainer, Options options, Memory staging);

  absl::Status Write(int step, bool last);
  void Launch(std::function<absl::Status()> work);
  void LaunchPublish(std::span<const SaveStatus> statuses);
  absl::Status Publish(const std::vector<std::string>& checksums,
                       const OutputFolder::Retention& retention);
  absl::Status Drop(const SaveProtocol::Decision& decision);

  Trainer& trainer_;
  const Options options_;
  const CheckpointShare share_;
  const Memory staging_;
  Memory snapshot_;
  SaveProtocol protocol_;

  UpdateState state_;
  std::vector<float> fp8_magnitudes_;
  std::string folder_;
  std::string checksum_;
  absl::Status result_;  // Of this rank's part in the stage, once it is done.
  std::atomic<bool> has_new_status_ = false;
  std::future<absl::Status> task_;
};

}  // namespace lockstep
