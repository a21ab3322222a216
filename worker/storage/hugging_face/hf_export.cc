#include "worker/storage/hugging_face/hf_export.h"

#include <algorithm>

#include "absl/strings/str_split.h"
#include "base/buckets.h"
#include "base/durable_file.h"
#include "base/json.h"
#include "base/nf4.h"
#include "base/ordered_tasks.h"
#include "base/symlink.h"
#include "model/hf_config.h"
#include "model/peft.h"
#include "model/peft_experts.h"
#include "model/safetensors.h"
#include "plan/workload.h"
#include "proto/message_io.h"
#include "worker/storage/hugging_face/merged_parameters.h"
#include "worker/storage/hugging_face/stored_order.h"

namespace lockstep {
namespace {

// SHA-256, unlike a checkpoint's checksums, so that `sha256sum -c` can check
// it.

// `ours` has one slab of the tensor.
std::string InStoredOrder(const std::string& ours, const StoredOrder& order,
                          int64_t element_bytes) {
  const int64_t matrix_bytes = order.outputs() * order.cols() * element_bytes;
  std::string slab(ours.size(), '\0');
  for (int64_t matrix = 0; matrix < std::ssize(ours) / matrix_bytes; ++matrix)
    order.ToSlab(&ours[matrix * matrix_bytes], matrix, {0, order.outputs()},
                 element_bytes, slab.data());
  return slab;
}

absl::StatusOr<std::string> EncodePiece(const ParameterSource& source,
                                        const HfTensor& tensor, Range piece,
                                        DType dtype) {
  std::vector<float> values(piece.size());
  RETURN_IF_ERROR(source(*tensor.parameter,
                         piece.Shifted(tensor.elements.begin), values.data()));
  std::string bytes(piece.size() * SizeOf(dtype), '\0');
  ConvertElements(values.data(), DType::kF32, bytes.data(), dtype,
                  piece.size());
  if (tensor.layout == HfTensor::Layout::kAsIs) return bytes;
  values = std::vector<float>();  // An expert is large.
  return InStoredOrder(bytes, StoredOrder(tensor), SizeOf(dtype));
}

absl::Status WriteTensors(const ParameterSource& source,
                          const std::vector<HfTensor>& tensors, DType dtype,
                          const std::string& path) {
  constexpr int64_t kLeastPieceElements = 1 << 20;
  std::vector<TensorHeading> headings;
  headings.reserve(tensors.size());
  for (const HfTensor& tensor : tensors) {
    if (!headings.empty() && headings.back().name == tensor.name) {
      headings.back().shape[0] += tensor.Shape()[0];
    } else {
      headings.push_back({tensor.name, dtype, tensor.Shape()});
    }
  }
  ASSIGN_OR_RETURN(DurableFile file, DurableFile::Create(path));
  RETURN_IF_ERROR(file.Append(SafetensorsHeader(headings)));
  OrderedTasks<std::string> pieces(
      [&](const std::string& bytes) { return file.Append(bytes); });
  for (const HfTensor& tensor : tensors) {
    const int64_t size = tensor.elements.size();
    const int64_t piece_size =
        tensor.layout != HfTensor::Layout::kAsIs
            ? StoredOrder(tensor).SlabOf(0).size()
            : RoundUp(kLeastPieceElements, kNf4Block * tensor.parameter->cols);
    for (int64_t i = 0; i < CeilDiv(size, piece_size); ++i) {
      RETURN_IF_ERROR(pieces.Add(
          [&source, &tensor, dtype, piece = Block(size, piece_size, i)] {
            return EncodePiece(source, tensor, piece, dtype);
          },
          /*is_small=*/size < kLeastPieceElements / 8));
    }
  }
  RETURN_IF_ERROR(pieces.Finish());
  return file.Commit();
}

// Byte for byte, under their own names.
absl::Status CopyTensors(const std::map<std::string, FileTensor>& tensors,
                         const std::string& path) {
  constexpr int64_t kPieceBytes = 16 << 20;
  StoredTensors listed;
  int64_t end = 0;
  for (const auto& [name, tensor] : tensors) {
    StoredTensor& copy = listed[name] = tensor.stored;
    copy.bytes = {end, end + copy.bytes.size()};
    end = copy.bytes.end;
  }
  ASSIGN_OR_RETURN(DurableFile file, DurableFile::Create(path));
  RETURN_IF_ERROR(file.Append(SafetensorsHeader(listed)));
  for (const auto& [name, tensor] : tensors) {
    const Range bytes = tensor.stored.bytes;
    for (int64_t i = 0; i < CeilDiv(bytes.size(), kPieceBytes); ++i) {
      ASSIGN_OR_RETURN(
          const std::string piece,
          tensor.file.Read(
              Block(bytes.size(), kPieceBytes, i).Shifted(bytes.begin)));
      RETURN_IF_ERROR(file.Append(piece));
    }
  }
  return file.Commit();
}

absl::Status WriteWeights(const ParameterSource& source,
                          const ModelDescription& model,
                          const Wrapping& wrapping, DType dtype,
                          int64_t max_file_bytes, const std::string& folder) {
  std::vector<std::vector<HfTensor>> files;
  int64_t file_bytes = 0;
  int64_t total_bytes = 0;
  for (const HfTensor& tensor : model.inventory.model_tensors()) {
    const int64_t bytes = tensor.elements.size() * SizeOf(dtype);
    if (files.empty() || file_bytes + bytes > max_file_bytes) {
      files.emplace_back();
      file_bytes = 0;
    }
    files.back().emplace_back(tensor).name = wrapping.StoredName(tensor.name);
    file_bytes += bytes;
    total_bytes += bytes;
  }
  const size_t count = files.size() + (wrapping.other_tensors.empty() ? 0 : 1);
  const auto name_of = [&](size_t i) {
    return count == 1
               ? "model.safetensors"
               : fmt::format("model-{:05}-of-{:05}.safetensors", i + 1, count);
  };
  Json index;
  for (size_t i = 0; i < files.size(); ++i) {
    for (const HfTensor& tensor : files[i])
      index["weight_map"][tensor.name] = name_of(i);
    RETURN_IF_ERROR(
        WriteTensors(source, files[i], dtype, JoinPath(folder, name_of(i))));
  }
  if (count == 1) return absl::OkStatus();
  for (const auto& [name, tensor] : wrapping.other_tensors) {
    index["weight_map"][name] = name_of(files.size());
    total_bytes += tensor.stored.bytes.size();
  }
  if (count > files.size())
    RETURN_IF_ERROR(CopyTensors(wrapping.other_tensors,
                                JoinPath(folder, name_of(files.size()))));
  index["metadata"]["total_size"] = total_bytes;
  return WriteFileDurably(JoinPath(folder, "model.safetensors.index.json"),
                          index.dump(2) + "\n");
}

absl::Status WriteFiles(const ExportFiles& files, const std::string& folder) {
  for (const auto& [name, contents] : files.contents) {
    RETURN_IF_ERROR(CreateFolder(ParentFolder(JoinPath(folder, name))));
    RETURN_IF_ERROR(WriteFileDurably(JoinPath(folder, name), contents));
  }
  return absl::OkStatus();
}

absl::Status WriteAdapter(const ExportedValues& values,
                          const ModelDescription& model,
                          const v1::ModelSpec& spec, const ExportFiles& files,
                          const std::string& folder) {
  RETURN_IF_ERROR(CreateFolder(folder));
  RETURN_IF_ERROR(WriteFiles(files, folder));
  const ParameterSource source = [&](const Parameter& parameter, Range elements,
                                     float* out) {
    const bool trains = parameter.storage == Storage::kTrainable;
    return (trains ? values.trained : values.start)(parameter, elements, out);
  };
  RETURN_IF_ERROR(WriteTensors(source, StoredAdapterTensors(model), DType::kF32,
                               JoinPath(folder, kPeftWeightsName)));
  return WriteFileDurably(JoinPath(folder, kPeftConfigName),
                          PeftConfigOf(model, spec));
}

// By their paths within `folder`. `inner` is empty, or ends in a slash.
absl::StatusOr<std::vector<std::string>> ListFilesUnder(
    const std::string& folder, const std::string& inner) {
  ASSIGN_OR_RETURN(const std::vector<std::string> names,
                   ListFolder(JoinPath(folder, inner)));
  std::vector<std::string> files;
  for (const std::string& name : names) {
    const std::string path = JoinPath(folder, inner + name);
    // Some stores go on listing a folder that has been emptied.
    if (IsBucketPath(path) ? FileStamp::Of(path).has_value()
                           : !IsFolder(path)) {
      files.push_back(inner + name);
    } else if (ReadLink(path).empty()) {
      ASSIGN_OR_RETURN(const std::vector<std::string> more,
                       ListFilesUnder(folder, inner + name + "/"));
      files.insert(files.end(), more.begin(), more.end());
    }
  }
  return files;
}

// The sums come last, since they mark an export in a bucket as finished.
absl::Status WriteProvenance(const v1::JobSpec& spec,
                             const std::string& folder) {
  const ScopedBucketReads once(ScopedBucketReads::kUncached);
  ASSIGN_OR_RETURN(const std::vector<std::string> names,
                   ListFilesUnder(folder, ""));
  std::string sums;
  for (const std::string& name : names) {
    if (name == kExportLockName) continue;
    ASSIGN_OR_RETURN(const std::string sum, Sha256Of(JoinPath(folder, name)));
    sums += fmt::format("{}  {}\n", sum, name);
  }
  RETURN_IF_ERROR(CreateFolder(JoinPath(folder, "lockstep")));
  RETURN_IF_ERROR(WriteFileDurably(JoinPath(folder, kExportedJobPath),
                                   ToJson(spec, JsonLayout::kIndented)));
  return WriteFileDurably(JoinPath(folder, kExportedSumsPath), sums);
}

// A branch on the Hub moves on, and an adapter fits only what it trained on.
v1::JobSpec PinnedSpecOf(const v1::ResolvedJob& job) {
  v1::JobSpec spec = job.spec();
  if (!job.hub_snapshot().empty())
    spec.mutable_model()->set_hub(job.hub_snapshot());
  if (!job.teacher().hub_snapshot().empty())
    spec.mutable_training()->mutable_distill()->mutable_teacher()->set_hub(
        job.teacher().hub_snapshot());
  return spec;
}

}  // namespace

absl::Status ExportModel(const ExportedValues& values,
                         const v1::ResolvedJob& job, const ExportFiles& files,
                         const ExportOptions& options,
                         const std::string& folder) {
  const ModelDescription model(job);
  const v1::JobSpec spec = PinnedSpecOf(job);
  if (spec.model().has_lora())
    RETURN_IF_ERROR(WriteAdapter(values, model, spec.model(), files,
                                 JoinPath(folder, kExportedAdapterPath)));
  if (!options.adapter_only) {
    const DType dtype = ComputeType(spec.training().precision());
    ASSIGN_OR_RETURN(const std::string config,
                     ExportModelConfig(job.model_config(), job.shape(), dtype));
    RETURN_IF_ERROR(WriteFileDurably(JoinPath(folder, "config.json"), config));
    RETURN_IF_ERROR(WriteFiles(files, folder));
    RETURN_IF_ERROR(WriteWeights(
        MergedParameters(values.start, values.trained, dtype), model,
        values.wrapping, dtype, options.max_file_bytes, folder));
  }
  RETURN_IF_ERROR(WriteProvenance(spec, folder));
  return SyncFolder(folder);
}

absl::Status ExportAdapter(const ExportedValues& values,
                           const v1::ResolvedJob& job,
                           const std::string& folder) {
  return WriteAdapter(values, ModelDescription(job), PinnedSpecOf(job).model(),
                      /*files=*/{}, folder);
}

absl::Status VerifyExport(const std::string& folder) {
  const ScopedBucketReads once(ScopedBucketReads::kUncached);
  const std::string sums_path = JoinPath(folder, kExportedSumsPath);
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

bool HoldsOnlyExportedFiles(const std::string& folder) {
  const auto sums = ReadFile(JoinPath(folder, kExportedSumsPath), 1 << 20);
  const auto names = ListFilesUnder(folder, "");
  return sums.ok() && names.ok() &&
         std::ranges::all_of(*names, [&](const std::string& name) {
           return name == kExportedSumsPath || name == kExportedJobPath ||
                  sums->find("  " + name + "\n") != std::string::npos;
         });
}

absl::Status MarkExportUnfinished(const std::string& folder) {
  return RemoveRecursively(JoinPath(folder, kExportedSumsPath));
}

bool IsFinishedExport(const std::string& folder) {
  return PathExists(JoinPath(folder, kExportedSumsPath));
}

}  // namespace lockstep
