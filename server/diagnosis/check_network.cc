// The rank that comes last to a collective waits for no other, so its wait is
// what the links cost. The rest of the others' is the straggler's.
#include <cmath>

#include "base/units.h"
#include "plan/bucket_plan.h"
#include "server/diagnosis/inquiry.h"

namespace lockstep {
namespace {

using internal::PortReading;

// What a port's counters have gained since its node's baseline.
struct PortGain {
  std::string node;
  std::string name;
  double link_downs = 0;
  double errors = 0;
  std::string commonest_error;
  std::optional<double> transmitted_bytes;
};

std::vector<PortGain> GainsOf(const std::string& node, const NodeTrend& trend) {
  std::vector<PortGain> gains;
  for (const PortReading& now : trend.latest.telemetry.ports()) {
    const auto& earlier = trend.baseline.telemetry.ports();
    const auto then = std::ranges::find_if(earlier, [&](const PortReading& p) {
      return p.device() == now.device() && p.port() == now.port();
    });
    if (then == earlier.end()) continue;
    PortGain& gain = gains.emplace_back(PortGain{
        .node = node,
        .name = fmt::format("{} port {} on {}", now.device(), now.port(), node),
        .link_downs = now.link_downs() - then->link_downs()});
    // A counter that has fallen was cleared, and tells nothing.
    if (now.active() && now.has_transmitted_bytes() &&
        now.transmitted_bytes() >= then->transmitted_bytes())
      gain.transmitted_bytes =
          now.transmitted_bytes() - then->transmitted_bytes();
    double most = 0;
    for (const auto& [counter, count] : now.errors()) {
      if (!then->errors().contains(counter)) continue;
      const double rise = std::max(0.0, count - then->errors().at(counter));
      gain.errors += rise;
      if (rise > most) gain.commonest_error = counter;
      most = std::max(most, rise);
    }
  }
  return gains;
}

class NetworkCheck {
 public:
  explicit NetworkCheck(Inquiry& inquiry)
      : inquiry_(inquiry),
        table_(inquiry.table),
        tuning_(inquiry.spec.tuning()),
        nodes_(inquiry.Nodes()),
        links_part_(1 - inquiry.stragglers_part_of_collectives),
        exposed_(table_.Least([&](const StepSample& sample) {
          return links_part_ * sample.exposed;
        })),
        unexplained_(MeanOf(exposed_)),
        in_collectives_(MeanOf(table_.Least(&StepSample::communication))),
        sent_bytes_(table_.Mean(0, &StepSample::sent_bytes)) {}

  void Run() {
    const size_t before = inquiry_.findings.size();
    if (nodes_.size() > 1) {
      CheckPorts();
      if (inquiry_.on_gpus()) CheckSockets();
    }
    const bool port_at_fault = inquiry_.findings.size() > before;
    if (table_.LastingShareOf(exposed_) < kShareWorthReporting) return;
    CountBuckets();
    const double whole = unexplained_;
    CheckHiding();
    // The rest is worth a word if it is large, or the greater part.
    if (port_at_fault || (table_.ShareOf(unexplained_) < kShareWorthReporting &&
                          unexplained_ < whole / 2))
      return;
    if (!CheckLinkSpeed() && !CheckSmallBuckets()) ReportTooMuchTraffic();
  }

 private:
  std::string Exposure() const {
    return fmt::format("Each rank waits at least {} a step for collectives",
                       FormatDuration(MeanOf(exposed_)));
  }

  v1::Finding& ReportRest(v1::Finding::Cause cause, const std::string& title,
                          const std::string& evidence,
                          const std::string& advice) {
    return inquiry_.Report(cause, table_.ShareOf(unexplained_), title, evidence,
                           advice);
  }

  void CheckPorts() {
    // Even a sound link has an error now and then.
    constexpr double kLeastErrors = 10;
    std::vector<PortGain> flapping;
    std::vector<PortGain> noisy;
    for (const auto& [node, trend] : inquiry_.observations.nodes()) {
      for (const PortGain& gain : GainsOf(node, trend)) {
        if (gain.link_downs > 0) {
          flapping.push_back(gain);
        } else if (gain.errors >= kLeastErrors) {
          noisy.push_back(gain);
        }
      }
    }
    std::ranges::stable_sort(flapping, std::greater(), &PortGain::link_downs);
    std::ranges::stable_sort(noisy, std::greater(), &PortGain::errors);
    if (!flapping.empty()) {
      ReportPorts(
          v1::Finding::FLAPPING_LINK, "A flapping link at ", flapping,
          fmt::format("has gone down {:.0f} time{}", flapping[0].link_downs,
                      flapping[0].link_downs == 1 ? "" : "s"));
    }
    if (!noisy.empty()) {
      ReportPorts(v1::Finding::INFINIBAND_ERRORS, "InfiniBand errors at ",
                  noisy,
                  fmt::format("has counted {:.0f} errors, mostly {},",
                              noisy[0].errors, noisy[0].commonest_error));
    }
  }

  void ReportPorts(v1::Finding::Cause cause, const std::string& title,
                   const std::vector<PortGain>& ports,
                   const std::string& symptom) {
    std::vector<std::string> names;
    names.reserve(ports.size());
    for (const PortGain& port : ports) names.push_back(port.name);
    const NodeTrend& trend = inquiry_.observations.nodes().at(ports[0].node);
    v1::Finding& finding = ReportRest(
        cause, title + ListBriefly(names),
        fmt::format("{} {} in the last {}. {}.", names[0], symptom,
                    FormatSeconds(trend.latest.telemetry.seconds() -
                                  trend.baseline.telemetry.seconds()),
                    Exposure()),
        fmt::format("Reseat or replace its cable, or leave the adapter out "
                    "with NCCL_IB_HCA. `lockstep move {}` takes the job "
                    "elsewhere.",
                    inquiry_.job.id()));
    for (const PortGain& port : ports) {
      if (std::ranges::count(finding.nodes(), port.node) == 0)
        finding.add_nodes(port.node);
    }
  }

  // Why the job's traffic seems not to pass the node's active ports, or "".
  static std::string SignOfSockets(const std::string& node,
                                   const NodeTrend& trend) {
    constexpr int kLeastSteps = 5;
    constexpr double kLeastShareSeen = 0.05;
    std::optional<double> seen;
    for (const PortGain& gain : GainsOf(node, trend)) {
      if (gain.transmitted_bytes)
        seen = seen.value_or(0) + *gain.transmitted_bytes;
    }
    if (!seen) return "";
    const std::string& obstacle = trend.latest.telemetry.rdma_obstacle();
    if (!obstacle.empty())
      return fmt::format("{} has an active port, but {}", node, obstacle);
    const double sent = trend.latest.sent_bytes - trend.baseline.sent_bytes;
    if (trend.latest.steps - trend.baseline.steps < kLeastSteps ||
        *seen >= kLeastShareSeen * sent)
      return "";
    return fmt::format(
        "While each rank sent {}, the active ports on {} sent {}",
        FormatBytes(std::llround(sent)), node,
        FormatBytes(std::llround(*seen)));
  }

  void CheckSockets() {
    std::vector<std::string> nodes;
    std::string evidence;
    for (const auto& [node, trend] : inquiry_.observations.nodes()) {
      const std::string sign = SignOfSockets(node, trend);
      if (sign.empty()) continue;
      nodes.push_back(node);
      if (evidence.empty() || !trend.latest.telemetry.rdma_obstacle().empty())
        evidence = sign;
    }
    if (nodes.empty()) return;
    ReportRest(
        v1::Finding::NCCL_SOCKETS,
        "NCCL uses sockets, and not InfiniBand, on " + ListBriefly(nodes),
        fmt::format("{}. {}.", evidence, Exposure()),
        "Give the agents libibverbs and /dev/infiniband, and check "
        "NCCL_IB_DISABLE, NCCL_NET and NCCL_IB_HCA. `lockstep doctor` "
        "there checks them.")
        .mutable_nodes()
        ->Add(nodes.begin(), nodes.end());
  }

  void CountBuckets() {
    const ModelDescription model(inquiry_.models.shape(),
                                 inquiry_.spec.model());
    const std::vector<Bucket> buckets = PlanBuckets(
        ParameterLayout::OfTrained(model, table_.ranks()), inquiry_.work);
    buckets_ = std::ssize(buckets);
    int64_t transient_elements = 0;
    for (const Bucket& bucket : buckets)
      transient_elements += bucket.transient ? bucket.extent.size() : 0;
    before_first_bucket_ = static_cast<double>(buckets[0].extent.size()) /
                           static_cast<double>(std::max(
                               transient_elements, buckets[0].extent.size()));
    constexpr double kUsualMib = 25;
    constexpr int kEnoughBuckets = 8;
    good_mib_ = std::min(kUsualMib, 4 * inquiry_.model.trained_parameters() /
                                        0x1p20 / kEnoughBuckets);
  }

  // Backward hides nothing if overlap is off, or until a bucket is full.
  void CheckHiding() {
    constexpr double kLateShare = 0.3;
    const bool starts_late = tuning_.has_bucket_mib() &&
                             before_first_bucket_ >= kLateShare &&
                             tuning_.bucket_mib() > 2 * good_mib_;
    if (tuning_.overlap() && !starts_late) return;
    const auto passes = static_cast<double>(
        inquiry_.work.shard_gradients ? 1 : inquiry_.Passes());
    const double cover = MeanOf(table_.Most(&StepSample::backward)) / passes *
                         (tuning_.overlap() ? before_first_bucket_ : 1);
    const double hidden = std::min(unexplained_, cover);
    if (table_.ShareOf(hidden) < kShareWorthReporting &&
        hidden < unexplained_ / 2)
      return;
    const std::string evidence =
        fmt::format("{}, and backward could hide up to {}.", Exposure(),
                    FormatDuration(cover));
    if (!tuning_.overlap()) {
      inquiry_.Report(v1::Finding::OVERLAP_OFF, table_.ShareOf(hidden),
                      "Communication does not overlap backward", evidence,
                      "Set tuning.overlap to true.");
    } else {
      inquiry_.Report(
          v1::Finding::BUCKET_SIZE, table_.ShareOf(hidden),
          "The gradient buckets are too large",
          fmt::format("None is full until {:.0f}% of backward has passed. {}",
                      100 * before_first_bucket_, evidence),
          fmt::format("Lower tuning.bucket_mib from {:g} to {:.2g}.",
                      tuning_.bucket_mib(), good_mib_));
    }
    unexplained_ -= hidden;
  }

  // What the ring's hops take in a step, however little they carry.
  double LatencySeconds() const {
    const double hop = inquiry_.on_gpus() ? 5e-6 : 250e-6;
    const int64_t rounds =
        inquiry_.work.shard_gradients ? inquiry_.Passes() : 1;
    return static_cast<double>(rounds * buckets_ + 1) * 2 *
           (table_.ranks() - 1) * hop;
  }

  double NominalRate() const {
    if (nodes_.size() == 1)
      return inquiry_.hardware.local_link_bytes_per_second;
    double rate = 0;
    for (const auto& [node, trend] : inquiry_.observations.nodes()) {
      for (const PortReading& port : trend.latest.telemetry.ports()) {
        if (port.active()) rate = std::max(rate, port.bytes_per_second());
      }
    }
    return inquiry_.on_gpus() && rate > 0
               ? rate
               : inquiry_.hardware.network_bytes_per_second;
  }

  std::string LessTraffic() const {
    if (inquiry_.work.shard_gradients && inquiry_.Passes() > 1)
      return "Set tuning.sharding to optimizer if that fits, so that gradients "
             "travel once a step.";
    return fmt::format(
        "{}ccumulate more: doubling training.global_batch_size to {} halves "
        "the traffic a token, but changes what is learned.",
        inquiry_.work.narrow_gradients
            ? "A"
            : "Set tuning.reduce_dtype to bf16, which halves the bytes. Or a",
        2 * int64_t{inquiry_.spec.training().global_batch_size()});
  }

  bool CheckLinkSpeed() {
    constexpr double kTimesSlower = 4;
    // CPU workers on one node have no link, only busy cores.
    if ((nodes_.size() == 1 && !inquiry_.on_gpus()) ||
        links_part_ * in_collectives_ <=
            kTimesSlower * (LatencySeconds() + sent_bytes_ / NominalRate()))
      return false;
    ReportRest(
        v1::Finding::SLOW_LINK,
        (nodes_.size() == 1 ? "A slow link between the GPUs of "
                            : "A slow link among ") +
            ListBriefly(nodes_),
        fmt::format("Collectives move {} a step at {}, where a link should "
                    "carry about {}. {}.",
                    FormatBytes(std::llround(sent_bytes_)),
                    FormatRate(sent_bytes_ / in_collectives_),
                    FormatRate(NominalRate()), Exposure()),
        "Run `lockstep doctor` there, and check that --advertise-address is on "
        "the fast network. If the link is as it should be: " +
            LessTraffic())
        .mutable_nodes()
        ->Add(nodes_.begin(), nodes_.end());
    return true;
  }

  bool CheckSmallBuckets() {
    if (!tuning_.has_bucket_mib() || tuning_.bucket_mib() > good_mib_ / 2 ||
        LatencySeconds() < sent_bytes_ / NominalRate())
      return false;
    ReportRest(v1::Finding::BUCKET_SIZE, "The gradient buckets are too small",
               fmt::format("{} of {} each on average spend longer in starting "
                           "than in sending. {}.",
                           Plural(buckets_, "bucket"),
                           FormatBytes(std::llround(sent_bytes_) / buckets_),
                           Exposure()),
               fmt::format("Raise tuning.bucket_mib from {:g} to {:.2g}.",
                           tuning_.bucket_mib(), good_mib_));
    return true;
  }

  void ReportTooMuchTraffic() {
    ReportRest(
        v1::Finding::EXPOSED_COMMUNICATION,
        "There is more communication than computation to hide it",
        fmt::format("{}. They take {} for {}, and backward takes {}.",
                    Exposure(), FormatDuration(in_collectives_),
                    FormatBytes(std::llround(sent_bytes_)),
                    FormatDuration(table_.Mean(0, &StepSample::backward))),
        LessTraffic());
  }

  Inquiry& inquiry_;
  const StepTable& table_;
  const v1::TuningSpec& tuning_;
  const std::vector<std::string> nodes_;
  const double links_part_;  // Of the time in collectives.
  const StepSeries exposed_;
  double unexplained_;  // The seconds of it that no finding has claimed.
  const double in_collectives_;
  const double sent_bytes_;
  int64_t buckets_ = 0;
  double before_first_bucket_ = 0;  // As a share of backward.
  double good_mib_ = 0;
};

}  // namespace

void CheckNetwork(Inquiry& inquiry) {
  if (inquiry.table.ranks() > 1) NetworkCheck(inquiry).Run();
}

}  // namespace lockstep
