#include "fit/hardware.h"

#include <algorithm>
#include <array>

#include "absl/strings/ascii.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"
#include "base/fp8.h"
#include "base/machine.h"
#include "base/text.h"

namespace lockstep {
namespace {

// Dense rates from NVIDIA's data sheets, with FP32 accumulation.
struct Gpu {
  std::string_view name;
  double memory_gib;
  double half_tflops;
  double single_tflops;
  double memory_gb_per_second;
  double link_gb_per_second;
  bool has_fp8 = true;
};

constexpr std::array kGpus = {
    Gpu{"a10g-24gb", 22, 70, 35, 600, 32, false},
    Gpu{"a100-40gb", 39.5, 312, 19.5, 1555, 300, false},
    Gpu{"a100-80gb", 79, 312, 19.5, 2039, 300, false},
    Gpu{"b200-180gb", 177, 2250, 75, 7700, 900},
    Gpu{"h100-80gb", 79, 989, 67, 3350, 450},
    Gpu{"h200-141gb", 139, 989, 67, 4800, 450},
    Gpu{"l4-24gb", 22, 121, 30.3, 300, 32},
    Gpu{"l40s-48gb", 44, 362, 91.6, 864, 32},
    Gpu{"rtx4090-24gb", 23.5, 165, 82.6, 1008, 32},
};

// Operations a cycle for one core: FP32, then BF16.
std::array<double, 2> CoreWidths() {
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx512bf16")) return {48, 96};
  if (__builtin_cpu_supports("avx512f")) return {48, 48};
  if (__builtin_cpu_supports("avx2")) return {32, 32};
#endif
  return {16, 16};
}

Hardware HardwareOf(const Gpu& gpu) {
  // The links of 16 lanes. Hopper and Blackwell have the fifth generation's.
  const bool has_pcie5 = gpu.name.starts_with('h') || gpu.name.starts_with('b');
  return {.name = std::string(gpu.name),
          .workers_per_node = 8,
          .memory_bytes = gpu.memory_gib * 0x1p30,
          .runtime_bytes = 2.5 * 0x1p30,
          .micro_batch_tokens = 16384,
          .has_fp8 = gpu.has_fp8,
          .is_hopper = gpu.name.starts_with('h'),
          .half_flops = gpu.half_tflops * 1e12,
          .single_flops = gpu.single_tflops * 1e12,
          .memory_bytes_per_second = gpu.memory_gb_per_second * 1e9,
          .local_link_bytes_per_second = gpu.link_gb_per_second * 1e9,
          .network_bytes_per_second = 25e9,
          .host_link_bytes_per_second = has_pcie5 ? 64e9 : 32e9,
          .local_latency_seconds = 3e-6,
          .network_latency_seconds = 15e-6};
}

}  // namespace

absl::StatusOr<Hardware> NamedGpu(const std::string& name) {
  const std::string wanted = absl::AsciiStrToLower(name);
  std::vector<std::string> names;
  std::vector<const Gpu*> matches;
  for (const Gpu& gpu : kGpus) {
    if (names.emplace_back(gpu.name) == wanted ||
        gpu.name.starts_with(wanted + "-"))
      matches.push_back(&gpu);
  }
  if (matches.size() != 1) {
    return InvalidArgument("--gpu is \"{}\", but must be {}.", name,
                           ListAlternatives(names));
  }
  return HardwareOf(*matches[0]);
}

Hardware GpuNode(const v1::Gpu& gpu, int count, int64_t node_memory_bytes) {
  // "NVIDIA GeForce RTX 4090" has the word "rtx4090". An L40 is no L4.
  const std::string model = absl::StrReplaceAll(
      absl::AsciiStrToLower(gpu.model()), {{"rtx ", "rtx"}});
  const std::vector<std::string> words =
      absl::StrSplit(model, absl::ByAnyChar(" -"));
  const Gpu* nearest = nullptr;
  for (const Gpu& known : kGpus) {
    const bool fits = known.memory_gib * 0x1p30 <= gpu.memory_bytes();
    const std::string name(known.name.substr(0, known.name.find('-')));
    // A Grace superchip's GPU is named as in "GH200".
    if (fits && std::ranges::any_of(words, [&](const std::string& word) {
          return word == name || word == "g" + name;
        }))
      nearest = &known;
  }
  Hardware node = HardwareOf(nearest != nullptr ? *nearest : kGpus.back());
  // Hopper's cards for PCIe are slower than the modules in the table.
  node.known_model = nearest != nullptr &&
                     !(nearest->name.starts_with('h') &&
                       (model.ends_with("pcie") || model.ends_with("nvl")));
  node.name = gpu.model();
  node.workers_per_node = count;
  node.has_fp8 = gpu.compute_capability() >= kLeastFp8Architecture;
  node.is_hopper = gpu.compute_capability() == 90;
  // The driver keeps a little of it.
  node.memory_bytes = 0.99 * static_cast<double>(gpu.memory_bytes());
  if (node_memory_bytes > 0)
    node.host_memory_bytes = static_cast<double>(node_memory_bytes);
  return node;
}

Hardware CpuNode(int64_t memory_bytes, int slots) {
  const double cycles_per_second = 3e9 * UsableCores();
  return {.name = "cpu",
          .shared = true,
          .workers_per_node = slots,
          .memory_bytes = static_cast<double>(memory_bytes),
          .runtime_bytes = 0x1p26,
          .micro_batch_tokens = 2048,
          .half_flops = CoreWidths()[1] * cycles_per_second,
          .single_flops = CoreWidths()[0] * cycles_per_second,
          .memory_bytes_per_second = 10e9 * std::min(UsableCores(), 16),
          .local_link_bytes_per_second = 2e9,
          .network_bytes_per_second = 1.25e9,
          .host_link_bytes_per_second = 10e9,
          .local_latency_seconds = 100e-6,
          .network_latency_seconds = 200e-6};
}

}  // namespace lockstep
