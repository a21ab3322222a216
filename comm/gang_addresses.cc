#include "comm/gang_addresses.h"

#include "base/machine.h"

namespace lockstep {

absl::Status CheckGangAddresses(const GangOptions& options,
                                bool listens_on_loopback,
                                Rendezvous& rendezvous) {
  const auto key = [](int rank) { return fmt::format("machine/{}", rank); };
  const std::string machine = LoopbackIdentity();
  // The machine on one line, and on the next any complaint about itself.
  const std::string own =
      machine + "\n" +
      (listens_on_loopback
           ? fmt::format("rank {} on {} listens on loopback (its agent's "
                         "address is {})",
                         options.rank, HostName(), options.address)
           : "");
  if (options.rank != 0) return rendezvous.Put(key(options.rank), own);
  bool several_machines = false;
  std::string complaint;
  for (int rank = 0; rank < options.size; ++rank) {
    ASSIGN_OR_RETURN(const std::string theirs,
                     rank == 0 ? own : rendezvous.Get(key(rank)));
    several_machines |= !theirs.starts_with(machine + "\n");
    if (complaint.empty()) complaint = theirs.substr(theirs.find('\n') + 1);
  }
  if (!several_machines || complaint.empty()) return absl::OkStatus();
  return FailedPrecondition(
      "The workers are on several machines, but {}, where the others cannot "
      "reach it. Start that agent with --advertise-address and its machine's "
      "network address. It takes loopback by itself if the coordinator's name "
      "resolves there, as a machine's own name does in Debian's /etc/hosts.",
      complaint);
}

}  // namespace lockstep
