#include "tests/harness/fake_machine.h"

#include <algorithm>
#include <charconv>
#include <cstdio>
#include <cstdlib>
#include <optional>
#include <string_view>

#include "base/environment.h"
#include "base/random.h"
#include "tests/harness/split_text.h"

namespace lockstep::harness {
namespace {

std::optional<int> ParseCount(std::string_view text) {
  int value = 0;
  const char* end = text.data() + text.size();
  const auto result = std::from_chars(text.data(), end, value);
  if (result.ec != std::errc() || result.ptr != end || value < 0) return {};
  return value;
}

[[noreturn]] void RejectSetting(const std::string& setting) {
  std::fprintf(stderr, "LOCKSTEP_HARNESS_MACHINE: cannot understand '%s'\n",
               setting.c_str());
  std::abort();
}

FakeGpu MakeGpu(const std::string& host, int index) {
  uint64_t seed = index;
  for (const char letter : host) seed = DeriveSeed(seed, letter);
  Random random(seed);
  FakeGpu gpu{.uuid = "GPU", .pci_bus = 0x1A + 8 * index};
  for (int i = 0; i < 16; ++i) {
    gpu.uuid_bytes[i] = random.Bits();
    if (i == 0 || i == 4 || i == 6 || i == 8 || i == 10) gpu.uuid += '-';
    gpu.uuid += "0123456789abcdef"[gpu.uuid_bytes[i] >> 4];
    gpu.uuid += "0123456789abcdef"[gpu.uuid_bytes[i] & 15];
  }
  return gpu;
}

// The GPU that an index, a UUID or a unique prefix of one names, or null.
const FakeGpu* FindGpu(const std::vector<FakeGpu>& gpus,
                       const std::string& name) {
  if (const std::optional<int> index = ParseCount(name)) {
    return *index < std::ssize(gpus) ? &gpus[*index] : nullptr;
  }
  const auto matches = [&](const FakeGpu& gpu) {
    return name.starts_with("GPU-") && gpu.uuid.starts_with(name);
  };
  if (std::count_if(gpus.begin(), gpus.end(), matches) != 1) return nullptr;
  return &*std::find_if(gpus.begin(), gpus.end(), matches);
}

}  // namespace

int FakeMachine::DriverCudaVersion() const {
  if (driver.empty()) return 0;
  const int branch = std::atoi(driver.c_str());
  if (branch >= 580) return 13000;
  if (branch >= 570) return 12080;
  if (branch >= 550) return 12040;
  if (branch >= 535) return 12020;
  return branch >= 525 ? 12000 : 11040;
}

int FakeMachine::MaxSharedBytes() const {
  if (major == 9 || major == 10) return 227 << 10;
  if (major == 8 && minor == 0) return 163 << 10;
  return major >= 8 ? 99 << 10 : 64 << 10;
}

std::vector<FakeGpu> FakeMachine::VisibleGpus() const {
  std::vector<FakeGpu> usable = gpus;
  std::erase_if(usable, [](const FakeGpu& gpu) { return gpu.lost || gpu.mig; });
  if (Variable({"CUDA_DEVICE_ORDER"}) != "PCI_BUS_ID") {
    std::reverse(usable.begin(), usable.end());
  }
  const char* list = std::getenv("CUDA_VISIBLE_DEVICES");
  if (list == nullptr) return usable;
  std::vector<FakeGpu> visible;
  for (const std::string& name : SplitText(list, ',')) {
    const FakeGpu* gpu = FindGpu(usable, name);
    if (gpu == nullptr) break;
    if (FindGpu(visible, gpu->uuid) != nullptr) return {};  // Named twice.
    visible.push_back(*gpu);
  }
  return visible;
}

FakeMachine ReadFakeMachine() {
  FakeMachine machine;
  int count = 2;
  int lost = -1;
  int mig = -1;
  for (const std::string& setting :
       SplitText(Variable({"LOCKSTEP_HARNESS_MACHINE"}), ',')) {
    const std::vector<std::string> parts = SplitText(setting, '=');
    if (parts.size() != 2) RejectSetting(setting);
    const std::string& key = parts[0];
    const std::string& value = parts[1];
    const auto number = [&](const std::string& text) {
      const std::optional<int> parsed = ParseCount(text);
      if (!parsed) RejectSetting(setting);
      return *parsed;
    };
    if (key == "gpus") {
      count = number(value);
    } else if (key == "model") {
      machine.model = value;
    } else if (key == "capability") {
      const std::vector<std::string> digits = SplitText(value, '.');
      if (digits.size() != 2) RejectSetting(setting);
      machine.major = number(digits[0]);
      machine.minor = number(digits[1]);
    } else if (key == "memory_mib") {
      machine.memory_bytes = static_cast<size_t>(number(value)) << 20;
    } else if (key == "sms") {
      machine.sm_count = number(value);
    } else if (key == "driver") {
      machine.driver = value == "none" ? "" : value;
    } else if (key == "lost") {
      lost = number(value);
    } else if (key == "mig") {
      mig = number(value);
    } else if (key == "host") {
      machine.host = value;
    } else {
      RejectSetting(setting);
    }
  }
  for (int i = 0; i < count; ++i) {
    machine.gpus.push_back(MakeGpu(machine.host, i));
    machine.gpus[i].lost = i == lost;
    machine.gpus[i].mig = i == mig;
  }
  return machine;
}

}  // namespace lockstep::harness
