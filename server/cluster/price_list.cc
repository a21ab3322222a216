#include "server/cluster/price_list.h"

#include <algorithm>
#include <cmath>

#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"

namespace lockstep {

absl::StatusOr<PriceList> PriceList::Parse(
    const std::vector<std::string>& entries) {
  PriceList list;
  for (const std::string& entry : entries) {
    const size_t sign = entry.rfind('=');
    const std::string model = absl::AsciiStrToLower(
        sign == std::string::npos ? "" : entry.substr(0, sign));
    double price = 0;
    if (!absl::SimpleAtod(entry.substr(sign + 1), &price) ||
        !std::isfinite(price) || price < 0) {
      return InvalidArgument(
          "\"{}\" must be a number of 0 or more, alone or after a model, such "
          "as 2.5 or H100=2.5.",
          entry);
    }
    if (std::ranges::any_of(list.prices_, [&](const auto& known) {
          return known.first == model;
        })) {
      return InvalidArgument(
          "\"{}\" prices the same devices again. Leave one out.", entry);
    }
    list.prices_.emplace_back(model, price);
  }
  std::ranges::stable_sort(list.prices_, std::greater(),
                           [](const auto& one) { return one.first.size(); });
  return list;
}

std::optional<double> PriceList::For(const std::string& model) const {
  const std::string name = absl::AsciiStrToLower(model);
  for (const auto& [part, price] : prices_) {
    if (name.find(part) != std::string::npos) return price;
  }
  return std::nullopt;
}

}  // namespace lockstep
