#include "server/cluster/output_needs.h"

#include <algorithm>

#include "output/exports.h"
#include "output/output_layout.h"

namespace lockstep {
namespace {

using NeedsByFolder = std::map<std::string, internal::NeededOutputs>;

// Says whether the job needs anything.
bool AddNeedsOf(const JobRecord& record, NeedsByFolder& needs) {
  if (record.job().has_end_time()) return false;
  bool needs_any = false;
  const v1::JobSpec& spec = record.stored.spec();
  // It reports its parent's step as saved before it has saved that itself.
  if (const int step = spec.branch_from().step();
      step > 0 && record.job().checkpoint_step() <= step) {
    auto& steps = *needs[spec.branch_from().output_dir()].mutable_steps();
    if (std::ranges::count(steps, step) == 0) steps.Add(step);
    needs_any = true;
  }
  const std::string exports = fmt::format("/{}/", kExportsFolder);
  for (const std::string& path : ModelPathsOf(spec)) {
    const size_t at = path.rfind(exports + "step-");
    if (at == std::string::npos) continue;
    const size_t begin = at + exports.size();
    const std::string name = path.substr(begin, path.find('/', begin) - begin);
    internal::NeededOutputs& needed = needs[path.substr(0, at)];
    if (std::ranges::count(needed.exports(), name) == 0)
      needed.add_exports(name);
    needs_any = true;
  }
  return needs_any;
}

internal::NeededOutputs NeededOf(const JobRecord& record,
                                 const NeedsByFolder& needs) {
  internal::NeededOutputs needed;
  for (const std::string& folder : std::set{record.stored.spec().output_dir(),
                                            record.stored.real_output_dir()}) {
    if (const auto found = needs.find(folder); found != needs.end())
      needed.MergeFrom(found->second);
  }
  return needed;
}

}  // namespace

void OutputNeeds::Add(const JobRecord& record) {
  if (NeedsByFolder own; !AddNeedsOf(record, own)) return;
  needing_jobs_.insert(record.id());
  is_stale_ = true;
}

void OutputNeeds::Update() {
  if (!std::exchange(is_stale_, false)) return;
  const bool repeats = std::exchange(repeats_, false);
  const NeedsByFolder before = std::exchange(by_folder_, {});
  std::erase_if(needing_jobs_, [&](const std::string& id) {
    const JobRecord* record = jobs_.Find(id);
    return record == nullptr || !AddNeedsOf(*record, by_folder_);
  });
  if (before.empty() && by_folder_.empty()) return;
  for (const auto& [key, record] : jobs_.gangs()) {
    const std::string needed = Of(*record).SerializeAsString();
    const bool is_news =
        needed != NeededOf(*record, before).SerializeAsString() ||
        (repeats && !needed.empty());
    if (!is_news || !record->IsLive(0)) continue;
    auto& delivery =
        *transition_.NewCommand(*record->hosts[0]).mutable_delivery();
    *delivery.mutable_id() = record->IdOf(0);
    delivery.mutable_value()->set_key("needed");
    delivery.mutable_value()->set_value(needed);
    delivery.set_unasked(true);
  }
}

internal::NeededOutputs OutputNeeds::Of(const JobRecord& record) const {
  return NeededOf(record, by_folder_);
}

}  // namespace lockstep
