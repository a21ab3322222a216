#include "worker/checkpoint/hf_export.h"

#include <algorithm>
#include <cstring>

#include "absl/strings/str_split.h"
#include "base/durable_file.h"
#include "base/json.h"
#include "config/hf_config.h"
#include "proto/message_io.h"
#include "worker/checkpoint/hf_tensors.h"
#include "worker/checkpoint/safetensors.h"

namespace lockstep {
namespace {

// SHA-256, unlike a checkpoint's checksums, so that `sha256sum -c` can check
// it.
constexpr const char* kSumsPath = "lockstep/SHA256SUMS";

std::string Transposed(const std::string& matrix, int64_t cols,
                       int64_t element_bytes) {
  const int64_t rows = std::ssize(matrix) / element_bytes / cols;
  std::string result(matrix.size(), '\0');
  for (int64_t r = 0; r < rows; ++r) {
    for (int64_t c = 0; c < cols; ++c) {
      std::memcpy(&result[(c * rows + r) * element_bytes],
                  &matrix[(r * cols + c) * element_bytes], element_bytes);
    }
  }
  return result;
}

absl::Status AppendTensor(Trainer& trainer, const HfTensor& tensor,
                          DurableFile& file) {
  const Tensor whole = trainer.weights().Cols(
      tensor.elements.Shifted(tensor.parameter->extent.begin));
  const int64_t piece_size = tensor.transposed ? whole.cols : 1 << 22;
  for (int64_t i = 0; i < CeilDiv(whole.cols, piece_size); ++i) {
    const Tensor piece = whole.Cols(Block(whole.cols, piece_size, i));
    std::string bytes(piece.bytes(), '\0');
    RETURN_IF_ERROR(trainer.Download(piece, bytes.data()));
    if (tensor.transposed)
      bytes = Transposed(bytes, tensor.parameter->cols, SizeOf(piece.dtype));
    RETURN_IF_ERROR(file.Append(bytes));
  }
  return absl::OkStatus();
}

absl::Status WriteWeights(Trainer& trainer, const v1::ModelShape& shape,
                          int64_t max_file_bytes, const std::string& folder) {
  const std::vector<HfTensor> tensors = HfTensorsOf(shape, trainer.layout());
  std::vector<std::vector<TensorHeading>> files;
  int64_t file_bytes = 0;
  int64_t total_bytes = 0;
  for (const HfTensor& tensor : tensors) {
    const TensorHeading heading{tensor.name, trainer.weights().dtype,
                                tensor.Shape()};
    if (files.empty() || file_bytes + heading.bytes() > max_file_bytes) {
      files.emplace_back();
      file_bytes = 0;
    }
    files.back().push_back(heading);
    file_bytes += heading.bytes();
    total_bytes += heading.bytes();
  }
  Json index = {{"metadata", {{"total_size", total_bytes}}}};
  auto tensor = tensors.begin();
  for (size_t i = 0; i < files.size(); ++i) {
    const std::string name =
        files.size() == 1 ? "model.safetensors"
                          : fmt::format("model-{:05}-of-{:05}.safetensors",
                                        i + 1, files.size());
    ASSIGN_OR_RETURN(DurableFile file,
                     DurableFile::Create(JoinPath(folder, name)));
    RETURN_IF_ERROR(file.Append(SafetensorsHeader(files[i])));
    for (const TensorHeading& heading : files[i]) {
      index["weight_map"][heading.name] = name;
      RETURN_IF_ERROR(AppendTensor(trainer, *tensor++, file));
    }
    RETURN_IF_ERROR(file.Commit());
  }
  if (files.size() == 1) return absl::OkStatus();
  return WriteFileDurably(JoinPath(folder, "model.safetensors.index.json"),
                          index.dump(2) + "\n");
}

absl::StatusOr<std::string> SumsOf(const std::string& folder,
                                   const std::string& inner) {
  ASSIGN_OR_RETURN(const std::vector<std::string> names,
                   ListFolder(JoinPath(folder, inner)));
  std::string sums;
  for (const std::string& name : names) {
    const std::string path = JoinPath(folder, inner + name);
    ASSIGN_OR_RETURN(
        const std::string found,
        IsFolder(path) ? SumsOf(folder, inner + name + "/") : Sha256Of(path));
    sums +=
        IsFolder(path) ? found : fmt::format("{}  {}{}\n", found, inner, name);
  }
  return sums;
}

absl::Status WriteProvenance(const v1::JobSpec& spec,
                             const std::string& folder) {
  ASSIGN_OR_RETURN(const std::string sums, SumsOf(folder, ""));
  RETURN_IF_ERROR(CreateFolder(JoinPath(folder, "lockstep")));
  RETURN_IF_ERROR(WriteFileDurably(JoinPath(folder, kSumsPath), sums));
  return WriteFileDurably(JoinPath(folder, kExportedJobPath),
                          ToJson(spec, JsonLayout::kIndented));
}

}  // namespace

absl::Status ExportModel(Trainer& trainer, const v1::ResolvedJob& job,
                         const ExportFiles& files, const ExportOptions& options,
                         const std::string& folder) {
  ASSIGN_OR_RETURN(
      const std::string config,
      ExportModelConfig(job.model_config(), trainer.weights().dtype));
  RETURN_IF_ERROR(WriteFileDurably(JoinPath(folder, "config.json"), config));
  for (const auto& [name, contents] : files.contents) {
    RETURN_IF_ERROR(CreateFolder(ParentFolder(JoinPath(folder, name))));
    RETURN_IF_ERROR(WriteFileDurably(JoinPath(folder, name), contents));
  }
  RETURN_IF_ERROR(
      WriteWeights(trainer, job.shape(), options.max_file_bytes, folder));
  RETURN_IF_ERROR(WriteProvenance(job.spec(), folder));
  return SyncFolder(folder);
}

absl::Status VerifyExport(const std::string& folder) {
  const std::string sums_path = JoinPath(folder, kSumsPath);
  ASSIGN_OR_RETURN(const std::string sums, ReadFile(sums_path, 1 << 20));
  if (sums.empty()) return DataLoss("{} is empty.", sums_path);
  for (const auto line : absl::StrSplit(sums, '\n', absl::SkipEmpty())) {
    const std::pair<std::string, std::string> entry =
        absl::StrSplit(line, absl::MaxSplits("  ", 1));
    const std::string path = JoinPath(folder, entry.second);
    ASSIGN_OR_RETURN(const std::string digest, Sha256Of(path));
    if (digest != entry.first)
      return DataLoss("{} has changed since it was written.", path);
  }
  return absl::OkStatus();
}

std::optional<v1::JobSpec> ExportedJob(const std::string& folder) {
  const auto json = ReadFile(JoinPath(folder, kExportedJobPath), 64 << 20);
  v1::JobSpec spec;
  if (!json.ok() || !FromJson(*json, spec).ok() ||
      spec.data().sequence_length() < 1)
    return std::nullopt;
  return spec;
}

}  // namespace lockstep
