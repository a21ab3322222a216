#include "server/agent/gpu_sensors.h"

#include <algorithm>
#include <span>

#include "base/logging.h"
#include "proto/worker_task.h"

namespace lockstep {
namespace {

using internal::GpuReading;

constexpr unsigned kMaxGpuProcesses = 128;
// A failing GPU can raise them without pause.
constexpr int kMaxEventsInReading = 64;

// None where NVML has no answer, which is not the same as 0.
template <typename Value, typename... Args>
std::optional<Value> Ask(const NvmlLibrary& nvml, const char* name,
                         Args... args) {
  Value value{};
  if (nvml.Call(name, args..., &value) != kNvmlSuccess) return std::nullopt;
  return value;
}

}  // namespace

GpuSensors::GpuSensors(const std::vector<v1::Gpu>& gpus) {
  nvml_.Call("nvmlEventSetCreate", &events_);
  for (const v1::Gpu& gpu : gpus) {
    Sensor& sensor = sensors_.emplace_back();
    sensor.kept.set_uuid(gpu.uuid());
    sensor.kept.set_model(gpu.model());
    nvml_.Call("nvmlDeviceGetHandleByUUID", PhysicalUuid(gpu).c_str(),
               &sensor.handle);
    if (events_ != nullptr && sensor.handle != nullptr &&
        nvml_.Call("nvmlDeviceRegisterEvents", sensor.handle, kNvmlXidEvent,
                   events_) == kNvmlSuccess)
      sensor.kept.set_xid_errors(0);
  }
}

GpuSensors::~GpuSensors() {
  if (events_ != nullptr) nvml_.Call("nvmlEventSetFree", events_);
}

void GpuSensors::Read(internal::Telemetry& telemetry) {
  TakeEvents();
  for (Sensor& sensor : sensors_) {
    NvmlMemory memory{};
    const int answer =
        sensor.handle != nullptr
            ? nvml_.Call("nvmlDeviceGetMemoryInfo", sensor.handle, &memory)
            : kNvmlGpuIsLost;
    const bool lost = answer == kNvmlGpuIsLost;
    if (lost && !sensor.kept.lost())
      LogWarning("{} does not answer. Reset it, or reboot.",
                 sensor.kept.uuid());
    sensor.kept.set_lost(lost);
    if (!lost) ReadEnergy(sensor);
    GpuReading& reading = *telemetry.add_gpus() = sensor.kept;
    if (lost) continue;
    if (answer == kNvmlSuccess) {
      reading.set_memory_used_bytes(static_cast<double>(memory.used));
      reading.set_memory_bytes(static_cast<double>(memory.total));
    }
    ReadGauges(sensor.handle, reading);
    ReadProcesses(sensor, reading);
  }
}

void GpuSensors::TakeEvents() {
  NvmlEvent event{};
  for (int i = 0; i < kMaxEventsInReading && events_ != nullptr &&
                  nvml_.Call("nvmlEventSetWait_v2", events_, &event,
                             /*milliseconds*/ 0U) == kNvmlSuccess;
       ++i) {
    const auto sensor =
        std::ranges::find(sensors_, event.device, &Sensor::handle);
    if (sensor == sensors_.end() || event.type != kNvmlXidEvent) continue;
    GpuReading& kept = sensor->kept;
    const auto xid = static_cast<double>(event.data);
    if (i == 0 || xid != kept.last_xid())
      LogWarning("{} reports Xid {}.", kept.uuid(), event.data);
    kept.set_xid_errors(kept.xid_errors() + 1);
    kept.set_last_xid(xid);
  }
}

void GpuSensors::ReadGauges(NvmlHandle gpu, GpuReading& reading) const {
  const auto read = [&](void (GpuReading::*set)(double), double unit,
                        const char* name, auto... args) {
    if (const auto value = Ask<unsigned>(nvml_, name, gpu, args...))
      (reading.*set)(unit * *value);
  };
  read(&GpuReading::set_celsius, 1, "nvmlDeviceGetTemperature", kNvmlGpuSensor);
  read(&GpuReading::set_sm_hertz, 1e6, "nvmlDeviceGetClockInfo", kNvmlSmClock);
  read(&GpuReading::set_max_sm_hertz, 1e6, "nvmlDeviceGetMaxClockInfo",
       kNvmlSmClock);
  read(&GpuReading::set_memory_hertz, 1e6, "nvmlDeviceGetClockInfo",
       kNvmlMemoryClock);
  read(&GpuReading::set_watts, 1e-3, "nvmlDeviceGetPowerUsage");
  read(&GpuReading::set_limit_watts, 1e-3, "nvmlDeviceGetEnforcedPowerLimit");
  read(&GpuReading::set_default_limit_watts, 1e-3,
       "nvmlDeviceGetPowerManagementDefaultLimit");
  if (const auto percent =
          Ask<NvmlUtilization>(nvml_, "nvmlDeviceGetUtilizationRates", gpu))
    reading.set_utilization(percent->gpu / 100.0);
  if (const auto bits =
          Ask<uint64_t>(nvml_, "nvmlDeviceGetCurrentClocksEventReasons", gpu))
    reading.set_throttles(*bits);
  for (const auto& [kind, set] :
       {std::pair{kNvmlCorrected, &GpuReading::set_corrected_ecc_errors},
        {kNvmlUncorrected, &GpuReading::set_uncorrected_ecc_errors}}) {
    if (const auto count = Ask<uint64_t>(nvml_, "nvmlDeviceGetTotalEccErrors",
                                         gpu, kind, kNvmlSinceDriverLoad))
      (reading.*set)(static_cast<double>(*count));
  }
}

void GpuSensors::ReadEnergy(Sensor& sensor) const {
  const auto now = Ask<uint64_t>(nvml_, "nvmlDeviceGetTotalEnergyConsumption",
                                 sensor.handle);
  if (!now) return;
  const uint64_t before = std::exchange(sensor.millijoules, now).value_or(*now);
  // The count starts again when the driver is reloaded.
  const uint64_t used = *now >= before ? *now - before : *now;
  sensor.kept.set_joules(sensor.kept.joules() +
                         static_cast<double>(used) / 1000);
}

void GpuSensors::ReadProcesses(Sensor& sensor, GpuReading& reading) const {
  std::array<NvmlProcess, kMaxGpuProcesses> processes{};
  unsigned count = kMaxGpuProcesses;
  if (nvml_.Call("nvmlDeviceGetComputeRunningProcesses_v3", sensor.handle,
                 &count, processes.data()) != kNvmlSuccess)
    return;
  std::array<NvmlProcessSample, kMaxGpuProcesses> samples{};
  unsigned sampled = kMaxGpuProcesses;
  const bool has_samples =
      count > 1 && nvml_.Call("nvmlDeviceGetProcessUtilization", sensor.handle,
                              samples.data(), &sampled,
                              sensor.sampled_until) == kNvmlSuccess;
  for (const NvmlProcess& found : std::span(processes).first(count)) {
    GpuReading::Process& process = *reading.add_processes();
    process.set_pid(static_cast<int>(found.pid));
    if (found.memory_bytes != kNvmlNotAvailable)
      process.set_memory_bytes(static_cast<int64_t>(found.memory_bytes));
    if (!has_samples) continue;
    process.set_utilization(0);  // An idle process has no sample.
    for (const NvmlProcessSample& sample : std::span(samples).first(sampled)) {
      if (sample.pid == found.pid) process.set_utilization(sample.sm / 100.0);
      sensor.sampled_until =
          std::max(sensor.sampled_until, sample.microseconds);
    }
  }
}

}  // namespace lockstep
