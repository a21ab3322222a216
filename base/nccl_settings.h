// NCCL's variables, read and matched the way that NCCL does it.
#pragma once

#include <map>
#include <string>

namespace lockstep {

struct NcclSetting {
  std::string value;
  std::string file;  // "" for the environment.
};

// By name, such as "NCCL_IB_DISABLE".
using NcclSettings = std::map<std::string, NcclSetting>;

// The environment outranks NCCL_CONF_FILE or ~/.nccl.conf, which outranks
// /etc/nccl.conf.
NcclSettings ReadNcclSettings();

// "" if it is not set.
std::string NcclValue(const NcclSettings& settings, const std::string& name);

// A switch, which is any number but 0.
bool NcclIsOn(const NcclSettings& settings, const std::string& name);

// A distance, when it is the one at which no two devices are near enough.
bool NcclIsNever(const NcclSettings& settings, const std::string& name);

inline bool NcclPeerAccessIsOff(const NcclSettings& settings) {
  return NcclIsOn(settings, "NCCL_P2P_DISABLE") ||
         NcclIsNever(settings, "NCCL_P2P_LEVEL");
}

// Whether a list such as "eth,ib", "=eth0", "^docker" or "mlx5_0:1" takes in a
// device. `port` is 0 for a network interface.
bool NcclListSelects(std::string list, const std::string& device, int port = 0);

}  // namespace lockstep
