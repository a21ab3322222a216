// Integer arithmetic for cutting work into parts.
#pragma once

#include <algorithm>
#include <cstdint>

namespace lockstep {

constexpr int64_t CeilDiv(int64_t value, int64_t divisor) {
  return (value + divisor - 1) / divisor;
}

constexpr int64_t RoundUp(int64_t value, int64_t multiple) {
  return CeilDiv(value, multiple) * multiple;
}

// The half-open interval [begin, end).
struct Range {
  int64_t begin = 0;
  int64_t end = 0;

  constexpr int64_t size() const { return end - begin; }
  constexpr Range Shifted(int64_t by) const { return {begin + by, end + by}; }
  bool operator==(const Range&) const = default;
};

// Part `index` of [0, total) cut into `parts` whose sizes differ by at most 1.
constexpr Range EvenPart(int64_t total, int64_t parts, int64_t index) {
  const auto start = [&](int64_t i) {
    return i * (total / parts) + std::min(i, total % parts);
  };
  return {start(index), start(index + 1)};
}

// Empty, but never negative, if they do not meet.
constexpr Range Intersection(Range a, Range b) {
  const int64_t begin = std::max(a.begin, b.begin);
  return {begin, std::max(begin, std::min(a.end, b.end))};
}

// Block `index` of [0, total) cut into blocks of `size`; the last may be short.
constexpr Range Block(int64_t total, int64_t size, int64_t index) {
  return {index * size, std::min(total, (index + 1) * size)};
}

}  // namespace lockstep
