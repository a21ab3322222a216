// Quantities as people read them.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

namespace lockstep {

// "512 B", "1.5 GiB".
std::string FormatBytes(int64_t bytes);

// "950", "12.3k", "124M".
std::string FormatCount(double count);

// "0.4s", "42s", "3m05s", "2h07m".
std::string FormatSeconds(double seconds);

// "1 worker", "2 workers".
std::string Plural(int64_t count, std::string_view noun);

}  // namespace lockstep
