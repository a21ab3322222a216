// A checkpoint is a folder with a safetensors file from each rank and a
// manifest. State is stored by parameter name and element, never by bucket or
// rank, so any layout of workers reads it.
#pragma once

#include <optional>
#include <string>

#include "output/checkpoint_folders.h"
#include "worker/engine/trainer.h"

namespace lockstep {

// The part of a trainer's state that its rank saves.
class CheckpointShare {
 public:
  static constexpr int64_t kPieceBytes = 4 << 20;

  enum class Contents : uint8_t { kState, kWeights };

  explicit CheckpointShare(const Trainer& trainer,
                           Contents contents = Contents::kState);

  int64_t bytes() const { return bytes_; }
  absl::Status CopyTo(Trainer& trainer, std::byte* copy) const;

  // Both write the rank's file in `folder`, sync it, and return its checksum. A
  // value that is not finite is an error. `staging` holds kPieceBytes.
  absl::StatusOr<std::string> WriteFromDevice(Trainer& trainer,
                                              std::byte* staging,
                                              const std::string& folder,
                                              int rank) const;
  // Any thread may call it.
  absl::StatusOr<std::string> WriteFromCopy(const std::byte* copy,
                                            const std::string& folder,
                                            int rank) const;

 private:
  using Fetch = std::function<absl::StatusOr<const std::byte*>(const Tensor&)>;

  absl::StatusOr<std::string> Write(const Fetch& fetch,
                                    const std::string& folder, int rank) const;

  std::string header_;
  std::vector<Tensor> runs_;
  int64_t bytes_ = 0;
};

// Which job saved a checkpoint, and how far that job was.
struct CheckpointOrigin {
  int step = 0;
  // Version 1 has neither of these.
  std::optional<int64_t> sequences;  // Taken by the steps so far.
  std::string folder_id;
};

// Makes the folder a checkpoint, given each rank's checksum.
absl::Status PublishCheckpoint(const std::string& folder,
                               const CheckpointOrigin& origin,
                               const UpdateState& state,
                               std::span<const float> fp8_magnitudes,
                               const std::vector<std::string>& checksums);

// The manifest goes first, so a removal that is cut short leaves no damage.
absl::Status RemoveCheckpoint(const std::string& folder);

struct Checkpoint {
  CheckpointOrigin origin;
  UpdateState state;
  SavedState saved;
  std::vector<float> fp8_magnitudes;
};

// The weights in a folder where each rank has written its share, with no
// manifest.
absl::StatusOr<ParameterSource> OpenWeightShares(const std::string& folder,
                                                 int workers);

enum class Verify { kStructure, kChecksums };

// Errors: FAILED_PRECONDITION if a newer release wrote it, which no older
// checkpoint should hide; otherwise it is damaged.
absl::StatusOr<Checkpoint> OpenCheckpoint(const std::string& folder,
                                          Verify verify);

}  // namespace lockstep
