#include "kernels/op_rules/rules.h"

namespace lockstep::op_rules {

absl::Status Check(const LoraProjection&) {
  return absl::UnimplementedError("dropout");
}
absl::Status Check(const LoraWeightGradient&) {
  return absl::UnimplementedError("dropout");
}
absl::Status Check(const LoraInputGradient&) {
  return absl::UnimplementedError("dropout");
}

}  // namespace lockstep::op_rules
