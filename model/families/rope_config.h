// Rotary positions in a config.json, as transformers 4 and 5 write them.
#pragma once

#include "lockstep/v1/model_shape.pb.h"
#include "model/config_keys.h"

namespace lockstep {

struct RopeRules {
  double theta = 10000;  // If the config has none.
  // Phi's: part of a head may be left unturned, and all scaling is LongRoPE.
  bool like_phi = false;
  // The part of a head that is turned, if the config does not say. A family
  // with less than all may have any.
  double rotated_fraction = 1;
};

// Each needs the shape's heads and positions.
void ReadRope(const ConfigKeys& keys, const RopeRules& rules,
              v1::ModelShape& shape);

// For a family whose windowed layers have their own. In transformers 4 those
// are unscaled, and `window_theta_key` has their base.
void ReadRopeByLayerType(const ConfigKeys& keys, const RopeRules& rules,
                         const char* window_theta_key, double window_theta,
                         v1::ModelShape& shape);

}  // namespace lockstep
