#pragma once

#include <optional>
#include <string>
#include <vector>

#include "base/status.h"

namespace lockstep {

// What an hour of a device costs, in any currency.
class PriceList {
 public:
  // Each entry is PRICE, for any device, or MODEL=PRICE. MODEL is "cpu", or a
  // part of a GPU's name in either case.
  static absl::StatusOr<PriceList> Parse(
      const std::vector<std::string>& entries);

  // The longest MODEL that matches decides.
  std::optional<double> For(const std::string& model) const;

 private:
  std::vector<std::pair<std::string, double>> prices_;
};

}  // namespace lockstep
