#pragma once

#include "kernels/device.h"
#include "lockstep/v1/model_shape.pb.h"

namespace lockstep {

// Fills the Rope op's table, [positions, head size], and waits until it is
// there.
absl::Status UploadRopeTable(const v1::ModelShape::Rope& rope,
                             const Tensor& table, Stream& stream);

}  // namespace lockstep
