// The layouts of users' token shards.
#pragma once

#include <string>

#include "data/token_file.h"

namespace lockstep {

struct TokenShard {
  enum class Layout : uint8_t { kBare, kLlmc, kMegatron, kNumPy };

  TokenFile tokens;
  Layout layout = Layout::kBare;
};

// Megatron's if an .idx lies beside it, llm.c's or NumPy's if it has that
// header, and otherwise bare ids. `width` is the bytes a token that the job
// gives, or 0; bare ids are then taken for nanoGPT's uint16.
absl::StatusOr<TokenShard> OpenTokenShard(const std::string& path,
                                          int64_t width = 0);

// Why bare ids may not be uint16, as a clause; or "".
absl::StatusOr<std::string> DoubtUint16(const TokenFile& tokens,
                                        int32_t vocab_size);

// Whether the name ends in .bin, .idx or .npy.
bool IsTokenShardName(const std::string& path);

// The header of an llm.c shard of `count` tokens, each `width` bytes.
std::string LlmcHeader(int64_t count, int64_t width);

}  // namespace lockstep
