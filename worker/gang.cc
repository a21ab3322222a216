#include "worker/gang.h"

namespace lockstep {
namespace {

// A table of their own for some of the ranks.
class PrefixedRendezvous final : public Rendezvous {
 public:
  PrefixedRendezvous(std::string prefix, Rendezvous& shared)
      : prefix_(std::move(prefix)), shared_(shared) {}

  absl::Status Put(const std::string& key, const std::string& value) override {
    return shared_.Put(prefix_ + key, value);
  }
  absl::StatusOr<std::string> Get(const std::string& key) override {
    return shared_.Get(prefix_ + key);
  }

 private:
  const std::string prefix_;
  Rendezvous& shared_;
};

}  // namespace

absl::StatusOr<Gang> Gang::Connect(Backend& backend, const GangOptions& options,
                                   const Workload& work,
                                   Rendezvous& rendezvous) {
  Gang gang;
  ASSIGN_OR_RETURN(gang.all, backend.Connect(options, rendezvous));
  if (!work.has_shard_groups()) return gang;
  const auto connect = [&](std::string name, int rank, int size) {
    GangOptions some = options;
    some.rank = rank;
    some.size = size;
    PrefixedRendezvous table(std::move(name), rendezvous);
    return backend.Connect(some, table);
  };
  const int group = options.rank / work.shard_group;
  const int shard = options.rank % work.shard_group;
  ASSIGN_OR_RETURN(gang.group, connect(fmt::format("group/{}/", group), shard,
                                       work.shard_group));
  ASSIGN_OR_RETURN(gang.replicas, connect(fmt::format("shard/{}/", shard),
                                          group, work.replicas()));
  return gang;
}

}  // namespace lockstep
