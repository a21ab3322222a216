#include "worker/storage/metrics/tensorboard_events.h"

#include <array>
#include <bit>
#include <chrono>
#include <cstring>

#include "lockstep/internal/storage.pb.h"
#include "output/step_figures.h"

namespace lockstep {
namespace {

using internal::TensorBoardEvent;

// TensorBoard reads the files whose names hold "tfevents", in their order.
constexpr std::string_view kEventFilePrefix = "events.out.tfevents.lockstep-";

// A record is its length, that length's checksum, the event, and the event's.
constexpr size_t kRecordHeadBytes = sizeof(uint64_t) + sizeof(uint32_t);
static_assert(std::endian::native == std::endian::little);

// CRC-32C, which Debian 12's abseil and zlib both lack, then TFRecord's mask.
uint32_t MaskedCrc(std::string_view bytes) {
  static constexpr auto kTable = [] {
    std::array<uint32_t, 256> table{};
    for (uint32_t i = 0; i < table.size(); ++i) {
      table[i] = i;
      for (int bit = 0; bit < 8; ++bit)
        table[i] = (table[i] >> 1) ^ (table[i] & 1 ? 0x82F63B78 : 0);
    }
    return table;
  }();
  uint32_t crc = ~0U;
  for (const char byte : bytes)
    crc = kTable[(crc ^ static_cast<uint8_t>(byte)) & 0xFF] ^ (crc >> 8);
  return std::rotr(~crc, 15) + 0xA282EAD8;
}

template <typename Number>
std::string LittleEndian(Number number) {
  return {reinterpret_cast<const char*>(&number), sizeof(number)};
}

std::string Framed(const std::string& event) {
  const std::string length = LittleEndian<uint64_t>(event.size());
  return length + LittleEndian(MaskedCrc(length)) + event +
         LittleEndian(MaskedCrc(event));
}

std::string Stamped(TensorBoardEvent event, int step) {
  event.set_wall_time(std::chrono::duration<double>(
                          std::chrono::system_clock::now().time_since_epoch())
                          .count());
  event.set_step(step);
  return Framed(event.SerializeAsString());
}

// The length of the sound records at the start that are for steps up to `step`.
size_t EventBytesThrough(std::string_view file, int step) {
  size_t at = 0;
  TensorBoardEvent event;
  while (file.size() - at >= kRecordHeadBytes) {
    uint64_t length = 0;
    std::memcpy(&length, file.data() + at, sizeof(length));
    const std::string body(file.substr(at + kRecordHeadBytes, length));
    const std::string record = Framed(body);
    if (!file.substr(at).starts_with(record) || !event.ParseFromString(body) ||
        event.step() > step)
      break;
    at += record.size();
  }
  return at;
}

absl::Status DropEventsAfter(const std::string& path, int step,
                             const Buckets::Guard& guard) {
  ASSIGN_OR_RETURN(const std::string bytes, ReadFile(path, kMaxLogBytes));
  const size_t kept = EventBytesThrough(bytes, step);
  if (kept == bytes.size()) return absl::OkStatus();
  return AppendLog::Open(path, kept, guard).status();
}

void AddScalar(TensorBoardEvent& event, const std::string& tag, double number) {
  TensorBoardEvent::Summary::Value& value =
      *event.mutable_summary()->add_value();
  value.set_tag(tag);
  value.set_simple_value(static_cast<float>(number));
}

void AddValidation(const v1::StepMetrics& metrics, TensorBoardEvent& event) {
  if (metrics.has_validation_loss())
    AddScalar(event, "validation/loss", metrics.validation_loss());
  for (const auto& [source, loss] : metrics.validation_losses())
    AddScalar(event, "validation/loss of " + source, loss);
  for (const StepFigure& figure : FiguresOf(metrics, kValidationPrefix))
    AddScalar(event, std::string("validation/") + figure.name, figure.value);
}

}  // namespace

absl::StatusOr<AppendLog> OpenEventFile(const std::string& folder, int attempt,
                                        int resumed_step,
                                        const Buckets::Guard& guard) {
  RETURN_IF_ERROR(CreateFolder(folder));
  ASSIGN_OR_RETURN(const std::vector<std::string> names, ListFolder(folder));
  for (const std::string& name : names) {
    if (name.starts_with(kEventFilePrefix))
      RETURN_IF_ERROR(
          DropEventsAfter(JoinPath(folder, name), resumed_step, guard));
  }
  ASSIGN_OR_RETURN(
      AppendLog file,
      AppendLog::Open(
          JoinPath(folder, fmt::format("{}{:08}", kEventFilePrefix, attempt)),
          0, guard));
  TensorBoardEvent version;
  version.set_file_version("brain.Event:2");
  TensorBoardEvent start;
  start.mutable_session_log()->set_status(TensorBoardEvent::SessionLog::START);
  RETURN_IF_ERROR(
      file.Append(Stamped(version, 0) + Stamped(start, resumed_step + 1)));
  return file;
}

std::string EventRecordOf(const v1::StepMetrics& metrics) {
  TensorBoardEvent event;
  const auto add = [&](const char* tag, double number) {
    AddScalar(event, tag, number);
  };
  add("train/loss", metrics.loss());
  if (metrics.has_grad_norm()) add("train/grad_norm", metrics.grad_norm());
  add("train/learning_rate", metrics.learning_rate());
  if (metrics.has_loss_scale()) add("train/loss_scale", metrics.loss_scale());
  AddValidation(metrics, event);
  if (metrics.has_initial_validation_loss())
    add("validation/initial_loss", metrics.initial_validation_loss());
  for (const StepFigure& figure : FiguresOf(metrics))
    AddScalar(event, std::string("train/") + figure.name, figure.value);
  for (const auto& [name, value] : metrics.figures())
    AddScalar(event, "figures/" + name, value);

  add("speed/tokens_per_second", metrics.tokens_per_second());
  add("speed/workers", metrics.workers());
  add("seconds/step", metrics.step_seconds());
  add("seconds/data_wait", metrics.data_wait_seconds());
  add("seconds/forward", metrics.forward_seconds());
  add("seconds/backward", metrics.backward_seconds());
  add("seconds/exposed_communication", metrics.exposed_communication_seconds());
  add("seconds/optimizer", metrics.optimizer_seconds());
  add("seconds/checkpoint", metrics.checkpoint_seconds());
  return Stamped(std::move(event), metrics.step());
}

std::string ValidationRecordOf(const v1::StepMetrics& metrics) {
  TensorBoardEvent event;
  AddValidation(metrics, event);
  return Stamped(std::move(event), metrics.step());
}

}  // namespace lockstep
