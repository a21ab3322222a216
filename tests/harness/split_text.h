#pragma once

#include <algorithm>
#include <string>
#include <vector>

namespace lockstep::harness {

// The pieces between separators; none if `text` is empty. The NVML stand-in is
// loaded into the product, so it brings no library that would do this.
inline std::vector<std::string> SplitText(const std::string& text,
                                          char separator) {
  std::vector<std::string> pieces;
  for (size_t begin = 0; begin < text.size();) {
    const size_t end = std::min(text.find(separator, begin), text.size());
    pieces.push_back(text.substr(begin, end - begin));
    begin = end + 1;
  }
  return pieces;
}

}  // namespace lockstep::harness
