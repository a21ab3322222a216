#include "worker/checkpoint/replica_check.h"

#include <algorithm>

#include "base/checksum.h"

namespace lockstep {

absl::Status CheckReplicas(Trainer& trainer, int rank, int step,
                           std::span<std::byte> staging) {
  const Tensor weights = trainer.weights();
  const int64_t piece_size = std::ssize(staging) / SizeOf(weights.dtype);
  Checksum checksum;
  for (int64_t i = 0; i < CeilDiv(weights.cols, piece_size); ++i) {
    const Tensor piece = weights.Cols(Block(weights.cols, piece_size, i));
    RETURN_IF_ERROR(trainer.Download(piece, staging.data()));
    checksum.Add({reinterpret_cast<const char*>(staging.data()),
                  static_cast<size_t>(piece.bytes())});
  }
  Trainer::Note note{};
  checksum.Hex().copy(note.data(), note.size());
  ASSIGN_OR_RETURN(std::vector<Trainer::Note> notes, trainer.Exchange(note));
  if (std::ranges::count(notes, note) == std::ssize(notes))
    return absl::OkStatus();

  // If one value has a majority, it is the median.
  std::ranges::sort(notes);
  const Trainer::Note median = notes[notes.size() / 2];
  if (note != median &&
      2 * std::ranges::count(notes, median) > std::ssize(notes)) {
    return Error(absl::StatusCode::kInternal,
                 "The weights of rank {} differ from the other ranks' after "
                 "step {}, so nothing was saved. Check that machine's memory "
                 "and GPU.",
                 rank, step);
  }
  return Error(absl::StatusCode::kUnavailable,
               "The ranks' weights differ after step {}, so nothing was saved.",
               step);
}

}  // namespace lockstep
