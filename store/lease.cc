#include "store/lease.h"

#include <poll.h>

#include <atomic>
#include <thread>

#include "absl/time/clock.h"
#include "base/secrets.h"
#include "base/subprocess.h"

namespace lockstep {
namespace {

constexpr absl::Duration kRenewalInterval = absl::Seconds(3);
constexpr absl::Duration kLeaseTerm = absl::Seconds(10);

std::atomic<int> leases_held = 0;
std::atomic<bool> releasing_leases = false;

// Each differs, so that each has a version of its own.
std::string LeaseText(const std::string& holder) {
  return fmt::format("{}\n{}\n", holder, RandomHex(8));
}

// Says whether `handle`'s other end is still open by then.
bool AwaitRenewal(const UniqueFd& handle) {
  constexpr int kPollMilliseconds = 50;
  pollfd closed{.fd = handle.get(), .events = POLLIN};
  for (const absl::Time due = absl::Now() + kRenewalInterval;
       absl::Now() < due;) {
    if (releasing_leases || poll(&closed, 1, kPollMilliseconds) > 0)
      return false;
  }
  return true;
}

void KeepLease(S3Store& store, const std::string& key,
               const std::string& holder, std::string version,
               const UniqueFd& handle) {
  ExcludeThreadFromS3Activity();
  while (AwaitRenewal(handle)) {
    const auto renewed = store.WriteIf(key, LeaseText(holder), version);
    if (absl::IsAborted(renewed.status())) return;
    version = renewed.value_or(version);
  }
  const auto now = store.Stat(key).value_or(std::nullopt);
  if (now && now->version == version) store.Remove(key).IgnoreError();
}

absl::Status LeaseIsHeld(const S3Store& store, const std::string& key) {
  return Error(absl::StatusCode::kAlreadyExists,
               "{} is held by another process.",
               store.root().Child(key).Path());
}

// The version of a lease that has lapsed, or "" if there is none.
absl::StatusOr<std::string> AwaitLapse(S3Store& store, const std::string& key) {
  constexpr absl::Duration kPause = absl::Milliseconds(500);
  ASSIGN_OR_RETURN(const std::optional<BlobInfo> first, store.Stat(key));
  if (!first) return "";
  // Pauses are counted, since nobody can renew while the store is down.
  for (absl::Duration seen; MayBeRenewed(*first) && seen < kLeaseTerm;
       seen += kPause) {
    absl::SleepFor(kPause);
    ASSIGN_OR_RETURN(const std::optional<BlobInfo> now, store.Stat(key));
    if (!now) return "";
    if (now->version != first->version) return LeaseIsHeld(store, key);
  }
  return first->version;
}

}  // namespace

absl::StatusOr<UniqueFd> TakeLease(S3Store store, const std::string& key,
                                   const std::string& holder) {
  ASSIGN_OR_RETURN(SocketPair handles, SocketPair::Create());
  ASSIGN_OR_RETURN(const std::string lapsed, AwaitLapse(store, key));
  const auto version = store.WriteIf(key, LeaseText(holder), lapsed);
  if (absl::IsAborted(version.status())) return LeaseIsHeld(store, key);
  RETURN_IF_ERROR(version.status());
  ++leases_held;
  std::thread([own = std::move(store), key, holder, first = *version,
               handle = std::move(handles.theirs)]() mutable {
    KeepLease(own, key, holder, first, handle);
    --leases_held;
  }).detach();
  return std::move(handles.ours);
}

bool MayBeRenewed(const BlobInfo& lease) {
  return absl::Now() - lease.modified < absl::Minutes(5);
}

void ReleaseAllLeases() {
  releasing_leases = true;
  for (const absl::Time end = absl::Now() + absl::Seconds(3);
       leases_held > 0 && absl::Now() < end;)
    absl::SleepFor(absl::Milliseconds(5));
}

}  // namespace lockstep
