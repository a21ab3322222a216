#pragma once

#include <optional>

#include "data/batch.h"
#include "kernels/device.h"

namespace lockstep {

static_assert(kNoTarget == kIgnoredTarget);

// The M <= N rows that the classifier runs on. All are I32.
struct TrainedRows {
  Tensor tokens;  // [M]: each row's place in the micro-batch, or -1 for a spare
                  // row
  Tensor targets;  // [M]
  Tensor rows;     // [N]: each token's row, or -1
};

// A micro-batch's place in its rank's batch.
struct PlaceInBatch {
  int64_t records = 0;  // In the whole batch, as the objective counts them.
  int64_t first_token = 0;
  bool is_last = false;
};

// Sequences, or this worker's part of each, as [N] I32 tensors on the device.
struct MicroBatch {
  // `rows` is [3, N], as UploadBatch fills it.
  static MicroBatch Over(const Tensor& rows, int64_t sequence_length) {
    return {rows.Rows({0, 1}), rows.Rows({1, 2}), rows.Rows({2, 3}),
            sequence_length};
  }

  // Some of its tokens, for layers that take each token alone.
  MicroBatch Tile(Range tile) const {
    return {.tokens = tokens.Cols(tile),
            .targets = targets.Cols(tile),
            .positions = positions.Cols(tile),
            .dropout_keys = dropout_keys.Cols(tile)};
  }

  // For the ops that look up RoPE's table.
  const Tensor& rope_positions() const {
    return rope_rows.present() ? rope_rows : positions;
  }

  Tensor tokens;
  Tensor targets;
  Tensor positions;
  int64_t sequence_length = 0;
  std::optional<TrainedRows> trained;  // Without them, it runs on every token.
  PlaceInBatch place;
  Tensor rope_rows;     // Where the plan has them.
  Tensor dropout_keys;  // Without them, nothing is dropped.
  // Where workers split sequences: the positions and targets of all parts.
  Tensor whole_sequences;
  // Then also, for experts, [2, N]: positions and targets by which TallyRouting
  // tells padding without a token's neighbours.
  Tensor padding_marks;
};

inline void UploadBatch(const SequenceArrays& host, const Tensor& rows,
                        Stream& stream) {
  int64_t row = 0;
  for (const int32_t* values : {host.tokens, host.targets, host.positions}) {
    stream.Copy(values, rows.At(row++), rows.cols * SizeOf(rows.dtype));
  }
}

}  // namespace lockstep
