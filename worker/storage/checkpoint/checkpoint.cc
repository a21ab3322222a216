#include "worker/storage/checkpoint/checkpoint.h"

#include <bit>
#include <cstring>
#include <span>

#include "absl/strings/numbers.h"
#include "base/buckets.h"
#include "base/durable_file.h"
#include "lockstep/internal/storage.pb.h"
#include "model/safetensors.h"
#include "proto/message_io.h"

namespace lockstep {
namespace {

using internal::CheckpointManifest;

constexpr int kManifestVersion = 3;

std::string RankFileName(size_t rank) {
  return fmt::format("rank-{:05}.safetensors", rank);
}

// Over a spelling of our own, which no protobuf release can change.
std::string ManifestChecksum(const CheckpointManifest& manifest) {
  Checksum checksum;
  checksum.Add(fmt::format("{} {} {} {:016x} {}", manifest.format_version(),
                           manifest.step(), manifest.updates(),
                           std::bit_cast<uint64_t>(manifest.loss_scale()),
                           manifest.steps_since_overflow()));
  for (const internal::StoredFile& file : manifest.files())
    checksum.Add(" " + file.name() + " " + file.checksum());
  if (manifest.format_version() >= 2)
    checksum.Add(
        fmt::format(" {} {}", manifest.sequences(), manifest.folder_id()));
  for (const double magnitude : manifest.fp8_magnitudes())
    checksum.Add(fmt::format(" {:016x}", std::bit_cast<uint64_t>(magnitude)));
  return checksum.Hex();
}

// BF16 is the upper half of FP32.
template <typename Bits>
bool AllFinite(const std::byte* bytes, int64_t count) {
  constexpr auto kExponent =
      static_cast<Bits>(0x7F800000 >> (32 - 8 * sizeof(Bits)));
  Bits largest = 0;
  for (int64_t i = 0; i < count; ++i) {
    Bits bits = 0;
    std::memcpy(&bits, bytes + i * sizeof(Bits), sizeof(Bits));
    largest = std::max<Bits>(largest, bits & kExponent);
  }
  return largest != kExponent;
}

absl::StatusOr<CheckpointManifest> ReadManifest(const std::string& folder) {
  const std::string path = ManifestPath(folder);
  ASSIGN_OR_RETURN(const std::string json, ReadFile(path, 16 << 20));
  CheckpointManifest manifest;
  RETURN_IF_ERROR(WithContext(path, FromJson(json, manifest)));
  if (manifest.format_version() > kManifestVersion) {
    return FailedPrecondition(
        "{} has format version {}, but this release reads up to {}. Upgrade "
        "Lockstep.",
        path, manifest.format_version(), kManifestVersion);
  }
  if (manifest.checksum() != ManifestChecksum(manifest))
    return DataLoss("{} does not match its checksum.", path);
  return manifest;
}

struct StoredRun {
  Range elements;
  InputFile file;
  Range bytes;
  DType dtype;
};
// By "KIND/PARAMETER".
using StoredRuns = std::map<std::string, std::vector<StoredRun>>;

absl::Status IndexRuns(const SafetensorsFile& file, StoredRuns& runs) {
  for (const auto& [name, tensor] : file.tensors) {
    const size_t at = name.rfind('@');
    const DType dtype =
        tensor.dtype == NameOf(DType::kBF16) ? DType::kBF16 : DType::kF32;
    int64_t first = 0;
    if (at == std::string::npos ||
        !absl::SimpleAtoi(name.substr(at + 1), &first) ||
        tensor.dtype != NameOf(dtype) || tensor.shape.size() != 1) {
      return DataLoss("{} holds a tensor that no checkpoint has: {}.",
                      file.file.path(), name);
    }
    runs[name.substr(0, at)].push_back(
        {{first, first + tensor.shape[0]}, file.file, tensor.bytes, dtype});
  }
  return absl::OkStatus();
}

ParameterSource SourceOf(const std::shared_ptr<StoredRuns>& runs,
                         const std::string& kind, const std::string& folder) {
  return [=](const Parameter& parameter, Range elements, float* out) {
    int64_t covered = 0;
    const auto found = runs->find(kind + "/" + parameter.name);
    for (const StoredRun& run :
         found == runs->end() ? std::span<const StoredRun>() : found->second) {
      const Range part = Intersection(elements, run.elements);
      if (part.size() == 0) continue;
      const int64_t begin =
          run.bytes.begin +
          (part.begin - run.elements.begin) * SizeOf(run.dtype);
      ASSIGN_OR_RETURN(
          const std::string bytes,
          run.file.Read({begin, begin + part.size() * SizeOf(run.dtype)}));
      ConvertElements(bytes.data(), run.dtype,
                      out + (part.begin - elements.begin), DType::kF32,
                      part.size());
      covered += part.size();
    }
    if (covered == elements.size()) return absl::OkStatus();
    return DataLoss(
        "{} lacks part of {}/{}, so it is not a checkpoint of this model.",
        folder, kind, parameter.name);
  };
}

}  // namespace

// Each tensor is a run of elements, named "KIND/PARAMETER@FIRST_ELEMENT".
CheckpointShare::CheckpointShare(const Trainer& trainer, Contents contents) {
  std::vector<TensorHeading> headings;
  const auto add = [&](const BucketShard& shard, Range part) {
    for (const ParameterRun& run : RunsIn(trainer.model().layout(), part)) {
      for (const auto& [kind, state] : shard.state) {
        if (contents == Contents::kWeights &&
            std::string_view(kind) != kMasterWeights)
          continue;
        headings.push_back({fmt::format("{}/{}@{}", kind, run.parameter->name,
                                        run.elements.begin),
                            state.dtype,
                            {run.elements.size()}});
        runs_.push_back(state.Cols(run.extent.Shifted(-shard.owned.begin)));
        bytes_ += runs_.back().bytes();
      }
    }
  };
  for (const BucketShard& shard : trainer.model().shards()) {
    for (const Range part : shard.share) add(shard, part);
  }
  header_ = SafetensorsHeader(headings);
}

absl::Status CheckpointShare::CopyTo(Trainer& trainer, std::byte* copy) const {
  for (const Tensor& run : runs_) {
    RETURN_IF_ERROR(trainer.model().Download(run, copy));
    copy += run.bytes();
  }
  return absl::OkStatus();
}

absl::StatusOr<std::string> CheckpointShare::WriteFromDevice(
    Trainer& trainer, std::byte* staging, const std::string& folder,
    int rank) const {
  return Write(
      [&](const Tensor& piece) -> absl::StatusOr<const std::byte*> {
        RETURN_IF_ERROR(trainer.model().Download(piece, staging));
        return staging;
      },
      folder, rank);
}

absl::StatusOr<std::string> CheckpointShare::WriteFromCopy(
    const std::byte* copy, const std::string& folder, int rank) const {
  return Write(
      [&](const Tensor& piece) {
        return std::exchange(copy, copy + piece.bytes());
      },
      folder, rank);
}

absl::StatusOr<std::string> CheckpointShare::Write(const Fetch& fetch,
                                                   const std::string& folder,
                                                   int rank) const {
  constexpr int64_t kPieceElements = kPieceBytes / sizeof(float);
  RETURN_IF_ERROR(CreateFolder(folder));
  ASSIGN_OR_RETURN(DurableFile file,
                   DurableFile::Create(JoinPath(folder, RankFileName(rank))));
  RETURN_IF_ERROR(file.Append(header_));
  for (const Tensor& run : runs_) {
    for (int64_t i = 0; i < CeilDiv(run.cols, kPieceElements); ++i) {
      const Tensor piece = run.Cols(Block(run.cols, kPieceElements, i));
      ASSIGN_OR_RETURN(const std::byte* bytes, fetch(piece));
      const auto all_finite = piece.dtype == DType::kBF16 ? AllFinite<uint16_t>
                                                          : AllFinite<uint32_t>;
      if (!all_finite(bytes, piece.cols)) {
        return absl::OutOfRangeError(
            "Some weights or moments are NaN or infinite.");
      }
      RETURN_IF_ERROR(file.Append({reinterpret_cast<const char*>(bytes),
                                   static_cast<size_t>(piece.bytes())}));
    }
  }
  RETURN_IF_ERROR(file.Commit());
  return file.checksum();
}

absl::Status PublishCheckpoint(const std::string& folder,
                               const CheckpointOrigin& origin,
                               const UpdateState& state,
                               std::span<const float> fp8_magnitudes,
                               const std::vector<std::string>& checksums) {
  CheckpointManifest manifest;
  manifest.set_format_version(kManifestVersion);
  manifest.set_step(origin.step);
  manifest.set_sequences(origin.sequences.value_or(0));
  manifest.set_folder_id(origin.folder_id);
  manifest.set_updates(static_cast<int>(state.updates));
  manifest.set_loss_scale(state.loss_scale);
  manifest.set_steps_since_overflow(
      static_cast<int>(state.steps_since_overflow));
  manifest.mutable_fp8_magnitudes()->Add(fp8_magnitudes.begin(),
                                         fp8_magnitudes.end());
  for (size_t i = 0; i < checksums.size(); ++i) {
    internal::StoredFile& file = *manifest.add_files();
    file.set_name(RankFileName(i));
    file.set_checksum(checksums[i]);
  }
  manifest.set_checksum(ManifestChecksum(manifest));
  const std::string json = ToJson(manifest, JsonLayout::kIndented);
  if (IsBucketPath(folder))
    return InBucket(&Buckets::WriteNew, ManifestPath(folder), json);
  RETURN_IF_ERROR(WriteFileDurably(ManifestPath(folder), json));
  return SyncFolder(ParentFolder(folder));
}

absl::Status RemoveCheckpoint(const std::string& folder) {
  RETURN_IF_ERROR(RemoveRecursively(ManifestPath(folder)));
  return RemoveRecursively(folder);
}

absl::StatusOr<ParameterSource> OpenWeightShares(const std::string& folder,
                                                 int workers) {
  const ScopedBucketReads once(ScopedBucketReads::kUncached);
  const auto runs = std::make_shared<StoredRuns>();
  for (int rank = 0; rank < workers; ++rank) {
    ASSIGN_OR_RETURN(
        const SafetensorsFile file,
        SafetensorsFile::Open(JoinPath(folder, RankFileName(rank))));
    RETURN_IF_ERROR(IndexRuns(file, *runs));
  }
  return SourceOf(runs, kMasterWeights, folder);
}

absl::StatusOr<Checkpoint> OpenCheckpoint(const std::string& folder,
                                          Verify verify) {
  const ScopedBucketReads once(ScopedBucketReads::kUncached);
  ASSIGN_OR_RETURN(const CheckpointManifest manifest, ReadManifest(folder));
  // All are opened before any is read through, since their job may prune them.
  std::vector<SafetensorsFile> files;
  for (const internal::StoredFile& listed : manifest.files()) {
    ASSIGN_OR_RETURN(
        files.emplace_back(),
        SafetensorsFile::Open(JoinPath(folder, FileName(listed.name()))));
  }
  const auto runs = std::make_shared<StoredRuns>();
  for (int i = 0; i < manifest.files_size(); ++i) {
    const SafetensorsFile& file = files[i];
    if (verify == Verify::kChecksums) {
      ASSIGN_OR_RETURN(const std::string found,
                       ChecksumOf(file.file, file.file.whole()));
      if (found != manifest.files(i).checksum())
        return DataLoss("{} does not match its checksum.", file.file.path());
    }
    RETURN_IF_ERROR(IndexRuns(file, *runs));
  }
  CheckpointOrigin origin{.step = manifest.step()};
  if (manifest.format_version() >= 2)
    origin = {manifest.step(), manifest.sequences(), manifest.folder_id()};
  return Checkpoint{
      .origin = origin,
      .state = {.loss_scale = manifest.loss_scale(),
                .steps_since_overflow = manifest.steps_since_overflow(),
                .updates = manifest.updates()},
      .saved =
          [runs, folder](const std::string& kind) {
            return SourceOf(runs, kind, folder);
          },
      .fp8_magnitudes = {manifest.fp8_magnitudes().begin(),
                         manifest.fp8_magnitudes().end()}};
}

}  // namespace lockstep
