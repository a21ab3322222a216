#pragma once

#include <functional>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "server/coordinator/store.h"

namespace lockstep {

// One who waits for a job's history to grow.
class HistoryReader {
 public:
  virtual ~HistoryReader() = default;
  virtual void Wake() = 0;
};

// What is to be done once a commit has ended, outside the lock.
using Effects = std::vector<std::function<void()>>;

// How far each job's events and log lines have got, in memory and on disk, and
// who waits for more.
// Threading: one thread at a time.
class JobHistories {
 public:
  // What will be on disk once a batch is.
  struct Mark {
    Store::Cursors cursors{};
    bool ended = false;
    bool forgotten = false;
  };
  using Marks = std::map<std::string, Mark>;
  enum class Supply { kSome, kNoneYet, kNoMore };

  JobHistories(const std::map<std::string, Store::Cursors>& stored,
               const JobTable& jobs);

  // Gives the message its cursor.
  template <typename Message>
  void Append(const std::string& job_id, Series series, Message& message,
              Store::Batch& batch) {
    message.set_cursor(++histories_[job_id].appended[series]);
    batch.entries.push_back(
        {job_id, series, message.cursor(), message.SerializeAsString()});
  }

  Marks Seal(const Store::Batch& batch, const JobTable& jobs);
  // Once that batch is on disk.
  void Release(const Marks& marks, Effects& effects);
  void WakeAll(Effects& effects);

  // Whether the disk has entries after `cursor`. After kNoneYet, `follower` is
  // woken once, when there may be. One who does not follow has none.
  Supply Ask(const std::string& job_id, Series series, int64_t cursor,
             const std::weak_ptr<HistoryReader>* follower);

 private:
  struct History {
    void Wake(Effects& effects);

    Store::Cursors appended{};
    Store::Cursors stored{};
    bool end_is_stored = false;
    std::vector<std::weak_ptr<HistoryReader>> readers;
  };

  std::map<std::string, History> histories_;
};

}  // namespace lockstep
