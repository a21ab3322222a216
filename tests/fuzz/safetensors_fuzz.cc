// Any file may be refused, but an accepted one's tensors must lie within it.
#include "base/logging.h"
#include "model/safetensors.h"

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  const std::string_view file(reinterpret_cast<const char*>(data), size);
  const auto tensors = lockstep::ParseSafetensors(file, size, "input");
  if (!tensors.ok()) return 0;
  for (const auto& [name, tensor] : *tensors) {
    if (tensor.bytes.begin < 0 || tensor.bytes.size() < 0 ||
        tensor.bytes.end > std::ssize(file)) {
      lockstep::Crash("A tensor lies outside the file.");
    }
  }
  return 0;
}
