// XXH3-64 checksums: they catch damage and change, not forgery.
#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <string_view>

#include "base/mapped_file.h"

struct XXH3_state_s;

namespace lockstep {

class Checksum {
 public:
  Checksum();

  Checksum& Add(std::string_view bytes);
  uint64_t Value() const;
  // Sixteen hexadecimal digits.
  std::string Hex() const;

 private:
  std::unique_ptr<XXH3_state_s, void (*)(XXH3_state_s*)> state_;
};

// Of `part` of the file's bytes, read in constant memory.
std::string ChecksumOf(const MappedFile& file, std::string_view part);

}  // namespace lockstep
