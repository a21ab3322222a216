#include "base/checksum.h"

#include <fmt/format.h>
#include <xxhash.h>

#include "base/sha256.h"

namespace lockstep {

Checksum::Checksum()
    : state_(XXH3_createState(),
             [](XXH3_state_t* state) { XXH3_freeState(state); }) {
  XXH3_64bits_reset(state_.get());
}

Checksum& Checksum::Add(std::string_view bytes) {
  XXH3_64bits_update(state_.get(), bytes.data(), bytes.size());
  return *this;
}

uint64_t Checksum::Value() const { return XXH3_64bits_digest(state_.get()); }

std::string Checksum::Hex() const { return fmt::format("{:016x}", Value()); }

absl::StatusOr<std::string> ChecksumOf(const InputFile& file, Range bytes) {
  Checksum checksum;
  RETURN_IF_ERROR(
      file.Scan(bytes, [&](std::string_view piece) { checksum.Add(piece); }));
  return checksum.Hex();
}

absl::StatusOr<std::string> Sha256Of(const std::string& path,
                                     std::string_view prefix) {
  ASSIGN_OR_RETURN(const InputFile file, InputFile::Open(path));
  Sha256 digest;
  digest.Add(prefix);
  RETURN_IF_ERROR(file.Scan(
      file.whole(), [&](std::string_view piece) { digest.Add(piece); }));
  return digest.Finish();
}

}  // namespace lockstep
