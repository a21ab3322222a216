#include "model/safetensors.h"

#include <algorithm>
#include <cstring>

#include "base/arithmetic.h"
#include "base/json.h"

namespace lockstep {
namespace {

// The reference reader's limit.
constexpr uint64_t kMaxHeaderBytes = 100'000'000;

// 0 for a type that no supported model holds.
int64_t ElementBytes(const std::string& dtype) {
  static const std::map<std::string, int64_t> kSizes = {
      {"BOOL", 1}, {"U8", 1},  {"I8", 1},  {"F16", 2}, {"BF16", 2},
      {"I16", 2},  {"F32", 4}, {"I32", 4}, {"F64", 8}, {"I64", 8}};
  return kSizes.contains(dtype) ? kSizes.at(dtype) : 0;
}

bool IsListOfSizes(const Json& json) {
  return json.is_array() &&
         std::all_of(json.begin(), json.end(), [](const Json& size) {
           return size.is_number_unsigned() &&
                  size.get<uint64_t>() < (uint64_t{1} << 62);
         });
}

absl::Status Damaged(const std::string& path, std::string_view cause) {
  return DataLoss("{} is damaged: {}. Download or copy it again.", path, cause);
}

absl::Status Truncated(const std::string& path, size_t bytes, uint64_t needed) {
  return DataLoss(
      "{} is truncated: it has {} bytes, and needs at least {}. Download or "
      "copy it again.",
      path, bytes, needed);
}

// Returns where its data lies after the header.
absl::StatusOr<Range> ParseEntry(const std::string& name, const Json& entry,
                                 const std::string& path,
                                 StoredTensor& tensor) {
  const Json& offsets = Member(entry, "data_offsets");
  if (!Member(entry, "dtype").is_string() ||
      !IsListOfSizes(Member(entry, "shape")) || !IsListOfSizes(offsets) ||
      offsets.size() != 2) {
    return Damaged(path,
                   fmt::format("the entry for {:.100} is malformed", name));
  }
  tensor.dtype = entry["dtype"];
  tensor.shape = entry["shape"].get<std::vector<int64_t>>();
  int64_t bytes = ElementBytes(tensor.dtype);
  if (bytes == 0) {
    return InvalidArgument(
        "{}: {:.100} has type {:.20}, but Lockstep reads F32, BF16 and F16. "
        "Use the unquantized model.",
        path, name, tensor.dtype);
  }
  bool overflow = false;
  for (const int64_t size : tensor.shape)
    overflow |= __builtin_mul_overflow(bytes, size, &bytes);
  const Range range{offsets[0], offsets[1]};
  if (overflow || bytes != range.size()) {
    return Damaged(
        path,
        fmt::format("the shape of {:.100} does not match its size", name));
  }
  return range;
}

}  // namespace

absl::StatusOr<StoredTensors> ParseSafetensors(std::string_view start,
                                               uint64_t file_bytes,
                                               const std::string& path) {
  if (start.starts_with("version https://git-lfs")) {
    return InvalidArgument(
        "{} is a Git LFS pointer, not the weights. Run `git lfs pull` in its "
        "folder.",
        path);
  }
  uint64_t header_bytes = 0;
  if (file_bytes < sizeof(header_bytes))
    return Truncated(path, file_bytes, sizeof(header_bytes));
  std::memcpy(&header_bytes, start.data(), sizeof(header_bytes));
  if (header_bytes > kMaxHeaderBytes)
    return Damaged(path, "it does not start as a safetensors file does");
  const uint64_t data_start = sizeof(header_bytes) + header_bytes;
  if (file_bytes < data_start) return Truncated(path, file_bytes, data_start);
  ASSIGN_OR_RETURN(
      const Json header,
      ParseJsonObject(start.substr(sizeof(header_bytes), header_bytes), path));

  StoredTensors tensors;
  std::vector<std::pair<int64_t, int64_t>> ranges;
  for (const auto& [name, entry] : header.items()) {
    if (name == "__metadata__") continue;
    ASSIGN_OR_RETURN(const Range range,
                     ParseEntry(name, entry, path, tensors[name]));
    ranges.emplace_back(range.begin, range.end);
    tensors[name].bytes = range.Shifted(static_cast<int64_t>(data_start));
  }
  std::sort(ranges.begin(), ranges.end());
  int64_t covered = 0;
  for (const auto& [begin, end] : ranges) {
    if (begin != covered)
      return Damaged(path, "its tensors overlap or leave a gap");
    covered = end;
  }
  if (data_start + covered > file_bytes)
    return Truncated(path, file_bytes, data_start + covered);
  if (data_start + covered < file_bytes)
    return Damaged(path, "bytes follow its last tensor");
  return tensors;
}

absl::StatusOr<SafetensorsFile> SafetensorsFile::Open(const std::string& path) {
  ASSIGN_OR_RETURN(const InputFile file, InputFile::Open(path));
  uint64_t header_bytes = 0;
  RETURN_IF_ERROR(
      file.Read({0, std::min<int64_t>(file.size(), sizeof(header_bytes))},
                &header_bytes));
  // Enough to tell what else the file is, if it has no sound header.
  constexpr int64_t kLeastBytes = 64;
  ASSIGN_OR_RETURN(
      const std::string start,
      file.Read(
          {0, kLeastBytes + static_cast<int64_t>(header_bytes > kMaxHeaderBytes
                                                     ? 0
                                                     : header_bytes)}));
  ASSIGN_OR_RETURN(StoredTensors tensors,
                   ParseSafetensors(start, file.size(), path));
  return SafetensorsFile{file, std::move(tensors)};
}

int64_t TensorHeading::bytes() const {
  int64_t bytes = SizeOf(dtype);
  for (const int64_t size : shape) bytes *= size;
  return bytes;
}

std::string SafetensorsHeader(const std::vector<TensorHeading>& tensors) {
  StoredTensors placed;
  int64_t offset = 0;
  for (const TensorHeading& tensor : tensors) {
    placed[tensor.name] = {std::string(NameOf(tensor.dtype)),
                           tensor.shape,
                           {offset, offset + tensor.bytes()}};
    offset += tensor.bytes();
  }
  return SafetensorsHeader(placed);
}

std::string SafetensorsHeader(const StoredTensors& tensors) {
  Json header = {{"__metadata__", {{"format", "pt"}}}};
  for (const auto& [name, tensor] : tensors)
    header[name] = {{"dtype", tensor.dtype},
                    {"shape", tensor.shape},
                    {"data_offsets", {tensor.bytes.begin, tensor.bytes.end}}};
  std::string json = header.dump();
  json.resize(RoundUp(std::ssize(json), 8), ' ');
  const uint64_t size = json.size();
  return std::string(reinterpret_cast<const char*>(&size), sizeof(size)) + json;
}

}  // namespace lockstep
