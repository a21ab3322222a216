// Every rank's step takes as long, so ranks are compared by their own work.
#include <map>

#include "base/units.h"
#include "server/diagnosis/inquiry.h"

namespace lockstep {
namespace {

using internal::GpuReading;

// The lower one, so that of two ranks or two nodes the faster is the norm.
double LowerMedian(std::vector<double> values) {
  const auto middle = values.begin() + (std::ssize(values) - 1) / 2;
  std::ranges::nth_element(values, middle);
  return *middle;
}

// The ranks of `shares`, the costliest first.
std::vector<int> WorstFirst(const std::map<int, double>& shares) {
  std::vector<int> ranks;
  ranks.reserve(shares.size());
  for (const auto& [rank, share] : shares) ranks.push_back(rank);
  std::ranges::stable_sort(ranks, std::greater(),
                           [&](int rank) { return shares.at(rank); });
  return ranks;
}

class RankCheck {
 public:
  explicit RankCheck(Inquiry& inquiry)
      : inquiry_(inquiry), table_(inquiry.table) {}

  void Run() {
    FindSlowRanks();
    CheckHeat();
    CheckPower();
    CheckStrangers();
    ReportStragglers();
    CheckBalance();
  }

 private:
  int64_t SequencesOf(int rank) const {
    return EvenPart(inquiry_.spec.training().global_batch_size(),
                    inquiry_.work.data_ranks(), inquiry_.work.DataRankOf(rank))
        .size();
  }
  const GpuTrend& GpuOf(int rank) const {
    return inquiry_.observations.ranks()[rank].gpu;
  }
  bool IsSlow(int rank) const { return slow_.contains(rank); }

  // The norm is what a usual rank would take for the largest share of the
  // batch.
  void FindSlowRanks() {
    StepSeries norm(table_.steps());
    for (int step = 0; step < table_.steps(); ++step) {
      std::vector<double> scaled;
      for (int rank = 0; rank < table_.ranks(); ++rank) {
        if (SequencesOf(rank) == 0) continue;
        const StepSample& sample = table_.At(rank, step);
        const double growth = static_cast<double>(inquiry_.work.batch_size) /
                              static_cast<double>(SequencesOf(rank));
        scaled.push_back(sample.work() + (growth - 1) * sample.compute());
      }
      norm[step] = LowerMedian(std::move(scaled));
    }
    // Ranks that take turns at being late are no stragglers. What the usual
    // rank loses in that way is not held against any.
    std::vector<double> means(table_.ranks());
    for (int rank = 0; rank < table_.ranks(); ++rank)
      means[rank] = table_.Mean(rank, &StepSample::work);
    usual_seconds_ = std::max(MeanOf(norm), LowerMedian(means));
    const double jitter = usual_seconds_ - MeanOf(norm);
    for (int rank = 0; rank < table_.ranks(); ++rank) {
      StepSeries excess = table_.OfRank(rank, &StepSample::work);
      for (int step = 0; step < table_.steps(); ++step)
        excess[step] -= norm[step] + jitter;
      if (table_.LastingShareOf(excess) >= kShareWorthReporting)
        slow_[rank] = table_.ShareOf(MeanOf(excess));
    }
  }

  // What it costs the step that the rank's GPU loses this share of its speed.
  double CostOf(int rank, double loss) const {
    const auto busy = [](const StepSample& sample) {
      return sample.compute() + sample.optimizer;
    };
    return table_.ShareOf(loss * table_.Mean(rank, busy));
  }

  // `shares` are estimates. A rank that is slow has been timed as well, and now
  // has a reason.
  template <typename Evidence>
  void ReportGpus(v1::Finding::Cause cause, std::map<int, double> shares,
                  const std::string& title, const Evidence& evidence,
                  const std::string& advice) {
    if (shares.empty()) return;
    for (auto& [rank, share] : shares) {
      if (IsSlow(rank)) share = std::max(share, slow_[rank]);
    }
    const std::vector<int> ranks = WorstFirst(shares);
    const int worst = ranks[0];
    v1::Finding& finding = inquiry_.Report(
        cause, shares[worst], title + inquiry_.Describe(ranks),
        fmt::format("{} on {} {}.", inquiry_.job.workers(worst).gpu(),
                    inquiry_.job.workers(worst).node(), evidence(GpuOf(worst))),
        fmt::format("{} `lockstep move {}` takes the job elsewhere.", advice,
                    inquiry_.job.id()));
    finding.set_estimated(!IsSlow(worst) || slow_[worst] < shares[worst]);
    inquiry_.Blame(finding, ranks);
    explained_.insert(explained_.end(), ranks.begin(), ranks.end());
  }

  static std::string Clocks(const GpuTrend& gpu, const RecentMean& loss) {
    return fmt::format("has lost {:.0f}% of its {:.0f} MHz", 100 * loss.value(),
                       gpu.latest.max_sm_hertz() / 1e6);
  }

  void CheckHeat() {
    constexpr double kLeastLoss = 0.03;
    std::map<int, double> shares;
    for (int rank = 0; rank < table_.ranks(); ++rank) {
      const RecentMean& loss = GpuOf(rank).thermal_loss;
      if (loss.known() && loss.value() >= kLeastLoss)
        shares[rank] = CostOf(rank, loss.value());
    }
    ReportGpus(
        v1::Finding::THERMAL_THROTTLING, shares, "Thermal throttling of ",
        [](const GpuTrend& gpu) {
          return fmt::format("{} to heat, and is at {:.0f} C",
                             Clocks(gpu, gpu.thermal_loss),
                             gpu.latest.celsius());
        },
        "Check its cooling, or lower its power with the agent's "
        "--gpu-power-limit-watts.");
  }

  // A busy GPU runs at its default limit, and some way below its highest clock.
  void CheckPower() {
    constexpr double kLeastLoss = 0.05;
    constexpr double kUsualLoss = 0.35;
    std::map<int, double> shares;
    for (int rank = 0; rank < table_.ranks(); ++rank) {
      const GpuTrend& gpu = GpuOf(rank);
      const bool unusual =
          gpu.latest.limit_watts() < gpu.latest.default_limit_watts() ||
          (gpu.latest.throttles() & GpuReading::POWER_BRAKE) != 0;
      if (gpu.power_loss.known() &&
          gpu.power_loss.value() >= (unusual ? kLeastLoss : kUsualLoss))
        shares[rank] = CostOf(rank, gpu.power_loss.value());
    }
    ReportGpus(
        v1::Finding::POWER_THROTTLING, shares, "Power throttling of ",
        [](const GpuTrend& gpu) {
          const GpuReading& now = gpu.latest;
          return fmt::format(
              "{} to {}. It draws {:.0f} W, with a limit of {:.0f} W and a "
              "default of {:.0f} W",
              Clocks(gpu, gpu.power_loss),
              (now.throttles() & GpuReading::POWER_BRAKE) != 0
                  ? "the power supply's brake"
                  : "its power limit",
              now.watts(), now.limit_watts(), now.default_limit_watts());
        },
        "Raise the limit with the agent's --gpu-power-limit-watts or "
        "`nvidia-smi --power-limit`, and check the power supply.");
  }

  void CheckStrangers() {
    std::map<int, double> shares;
    for (int rank = 0; rank < table_.ranks(); ++rank) {
      const RecentMean& share = GpuOf(rank).strangers_share;
      if (share.known()) shares[rank] = CostOf(rank, share.value());
    }
    ReportGpus(
        v1::Finding::FOREIGN_PROCESS, shares,
        "Another process shares the GPU of ",
        [](const GpuTrend& gpu) {
          std::vector<std::string> processes;
          processes.reserve(gpu.strangers.size());
          for (const GpuReading::Process& process : gpu.strangers) {
            processes.push_back(fmt::format(
                "process {}{}", process.pid(),
                process.has_memory_bytes()
                    ? " (" + FormatBytes(process.memory_bytes()) + ")"
                    : ""));
          }
          return fmt::format(
              "{} {}. Others take about {:.0f}% of its time",
              gpu.worker_is_unknown ? "runs, the worker among them,"
                                    : "also runs",
              ListBriefly(processes), 100 * gpu.strangers_share.value());
        },
        "End that process, or leave the GPU out of the agent's "
        "CUDA_VISIBLE_DEVICES.");
  }

  void ReportStragglers() {
    for (const int rank : explained_) slow_.erase(rank);
    if (slow_.empty()) return;
    const std::vector<int> ranks = WorstFirst(slow_);
    const int worst = ranks[0];
    const double seconds = table_.Mean(worst, &StepSample::work);
    // A CPU worker's own cores move its bytes, so its collectives are as slow.
    const double part =
        inquiry_.on_gpus() ? 0 : std::max(0.0, 1 - usual_seconds_ / seconds);
    inquiry_.stragglers_part_of_collectives = part;
    const double exposed = MeanOf(table_.Least(&StepSample::exposed));
    inquiry_.Blame(
        inquiry_.Report(
            v1::Finding::STRAGGLER,
            slow_[worst] + table_.ShareOf(part * exposed),
            "The others wait for " + inquiry_.Describe(ranks),
            fmt::format("Rank {} works for {} a step, and a usual rank for {}.",
                        worst, FormatDuration(seconds),
                        FormatDuration(usual_seconds_)),
            fmt::format("Look for other work or a fault on {}. `lockstep move "
                        "{}` takes the job elsewhere.",
                        inquiry_.job.workers(worst).node(), inquiry_.job.id())),
        ranks);
  }

  void CheckBalance() {
    const int64_t most = inquiry_.work.batch_size;
    const int64_t global = inquiry_.spec.training().global_batch_size();
    std::vector<int> heavy;
    std::vector<double> seconds;
    for (int rank = 0; rank < table_.ranks(); ++rank) {
      if (SequencesOf(rank) < most) continue;
      heavy.push_back(rank);
      seconds.push_back(table_.Mean(rank, &StepSample::compute));
    }
    const int64_t even = most * inquiry_.work.data_ranks();
    const double share = table_.ShareOf(LowerMedian(seconds) *
                                        static_cast<double>(even - global) /
                                        static_cast<double>(even));
    if (share < kShareWorthReporting) return;
    inquiry_.Blame(
        inquiry_.Report(
            v1::Finding::IMBALANCE, share,
            "More of the batch falls to " + inquiry_.Describe(heavy),
            fmt::format("{} do not divide among {} {}: some take {}, and "
                        "the rest take {} and wait.",
                        Plural(global, "sequence"), inquiry_.work.data_ranks(),
                        inquiry_.work.splits_sequences() ? "groups of workers"
                                                         : "workers",
                        most, most - 1),
            fmt::format("Set training.global_batch_size to {}, or "
                        "resources.workers to a divisor of {}.",
                        even, global * inquiry_.work.context_parallel)),
        heavy);
  }

  Inquiry& inquiry_;
  const StepTable& table_;
  std::map<int, double> slow_;  // The share of the step that each costs.
  double usual_seconds_ = 0;
  std::vector<int> explained_;
};

}  // namespace

void CheckRanks(Inquiry& inquiry) { RankCheck(inquiry).Run(); }

}  // namespace lockstep
