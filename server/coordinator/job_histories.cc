#include "server/coordinator/job_histories.h"

namespace lockstep {

JobHistories::JobHistories(const std::map<std::string, Store::Cursors>& stored,
                           const JobTable& jobs) {
  for (const auto& [id, cursors] : stored)
    histories_[id] = {cursors, cursors, jobs.Find(id)->job().has_end_time()};
}

JobHistories::Marks JobHistories::Seal(const Store::Batch& batch,
                                       const JobTable& jobs) {
  Marks marks;
  for (const Store::Batch::Entry& entry : batch.entries)
    marks.try_emplace(entry.job_id);
  for (const auto& [id, row] : batch.jobs)
    marks[id] = {.ended = !row || jobs.Find(id)->job().has_end_time(),
                 .forgotten = !row};
  for (auto& [id, mark] : marks) mark.cursors = histories_[id].appended;
  return marks;
}

void JobHistories::Release(const Marks& marks, Effects& effects) {
  for (const auto& [id, mark] : marks) {
    History& history = histories_[id];
    history.stored = mark.cursors;
    history.end_is_stored |= mark.ended;
    history.Wake(effects);
    if (mark.forgotten) histories_.erase(id);
  }
}

void JobHistories::WakeAll(Effects& effects) {
  for (auto& [id, history] : histories_) history.Wake(effects);
}

JobHistories::Supply JobHistories::Ask(
    const std::string& job_id, Series series, int64_t cursor,
    const std::weak_ptr<HistoryReader>* follower) {
  History& history = histories_[job_id];
  if (cursor < history.stored[series]) return Supply::kSome;
  if (follower == nullptr || history.end_is_stored) return Supply::kNoMore;
  std::erase_if(history.readers,
                [](const auto& other) { return other.expired(); });
  history.readers.push_back(*follower);
  return Supply::kNoneYet;
}

void JobHistories::History::Wake(Effects& effects) {
  for (std::weak_ptr<HistoryReader>& waiting : std::exchange(readers, {})) {
    effects.emplace_back([waiting = std::move(waiting)] {
      if (const auto reader = waiting.lock()) reader->Wake();
    });
  }
}

}  // namespace lockstep
