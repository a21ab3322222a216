#include "base/units.h"

#include <fmt/core.h>

#include <array>
#include <cmath>

namespace lockstep {
namespace {

// Three significant digits and the first suffix that leaves them under 1000.
std::string WithSuffix(double value, double factor,
                       const std::array<std::string_view, 5>& suffixes) {
  size_t index = 0;
  for (; value >= 999.5 && index + 1 < suffixes.size(); ++index)
    value /= factor;
  return fmt::format("{:.3g}{}", value, suffixes[index]);
}

}  // namespace

std::string FormatBytes(int64_t bytes) {
  return WithSuffix(static_cast<double>(bytes), 1024,
                    {" B", " KiB", " MiB", " GiB", " TiB"});
}

std::string FormatCount(double count) {
  return WithSuffix(count, 1000, {"", "k", "M", "B", "T"});
}

std::string FormatSeconds(double seconds) {
  if (seconds < 9.95) return fmt::format("{:.1f}s", seconds);
  const int64_t whole = std::llround(seconds);
  if (whole < 60) return fmt::format("{}s", whole);
  if (whole < 3600) return fmt::format("{}m{:02}s", whole / 60, whole % 60);
  return fmt::format("{}h{:02}m", whole / 3600, whole / 60 % 60);
}

std::string Plural(int64_t count, std::string_view noun) {
  return fmt::format("{} {}{}", count, noun, count == 1 ? "" : "s");
}

}  // namespace lockstep
