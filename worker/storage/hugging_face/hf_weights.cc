#include "worker/storage/hugging_face/hf_weights.h"

#include <fmt/format.h>

#include <algorithm>
#include <memory>
#include <set>

#include "base/checksum.h"
#include "base/file.h"
#include "base/json.h"
#include "model/family.h"
#include "model/peft.h"
#include "model/safetensors.h"
#include "model/wrapped_names.h"

namespace lockstep {
namespace {

constexpr const char* kHfHeadName = "lm_head.weight";

using FoundTensors = std::map<std::string, FileTensor>;

// A stored tensor, and its place in one of our parameters.
struct Piece {
  FileTensor found;
  DType dtype;
  Range elements;
  bool transposed;
};

absl::StatusOr<std::set<std::string>> WeightFiles(const std::string& folder) {
  if (PathExists(JoinPath(folder, "model.safetensors")))
    return std::set<std::string>{"model.safetensors"};
  const std::string index_path =
      JoinPath(folder, "model.safetensors.index.json");
  if (PathExists(index_path)) {
    ASSIGN_OR_RETURN(const Json index, ReadJsonObject(index_path));
    std::set<std::string> names;
    for (const Json& name : Member(index, "weight_map")) {
      if (!name.is_string() || FileName(name) != name.get<std::string>()) {
        return InvalidArgument(
            "{}: weight_map must name files in its own folder, not {:.100}.",
            index_path, name.dump());
      }
      names.insert(name.get<std::string>());
    }
    return names;
  }
  if (PathExists(JoinPath(folder, "pytorch_model.bin")) ||
      PathExists(JoinPath(folder, "pytorch_model.bin.index.json"))) {
    return InvalidArgument(
        "{} has its weights only as a pickle (pytorch_model.bin), which "
        "Lockstep does not run. "
        "Save the model as safetensors with transformers' save_pretrained.",
        folder);
  }
  return InvalidArgument(
      "{} holds no model.safetensors. Add the weights, or set model.init to "
      "random.",
      folder);
}

// Masks and frequencies that older files hold, and that are not parameters.
bool IsHfBuffer(const std::string& name) {
  return name.ends_with(".attn.bias") || name.ends_with(".attn.masked_bias") ||
         name.ends_with("rotary_emb.inv_freq");
}

// By the names that transformers writes today.
absl::StatusOr<FoundTensors> FindTensors(const std::string& folder,
                                         const v1::ModelShape& shape,
                                         Wrapping& wrapping) {
  ASSIGN_OR_RETURN(const std::set<std::string> files, WeightFiles(folder));
  const std::string prefix = BodyNameOf(shape);
  FoundTensors found;
  for (const std::string& file_name : files) {
    ASSIGN_OR_RETURN(const SafetensorsFile file,
                     SafetensorsFile::Open(JoinPath(folder, file_name)));
    for (const auto& [name, stored] : file.tensors) {
      if (IsHfBuffer(name)) continue;
      std::string full = shape.wrapper().empty() ? name : ModuleNameOf(name);
      if (full != name) wrapping.has_published_names = true;
      const bool is_language =
          full.starts_with(prefix) || full.starts_with("lm_head.");
      if (!is_language && !shape.wrapper().empty()) {
        wrapping.other_tensors.emplace(name, FileTensor{file.file, stored});
        continue;
      }
      if (!is_language) full.insert(0, prefix);
      if (!found.emplace(full, FileTensor{file.file, stored}).second) {
        return InvalidArgument(
            "{} holds {} twice. Download or save the model again.", folder,
            full);
      }
    }
  }
  return found;
}

// A tied model's files may hold the embedding, the head or both.
absl::Status MergeTiedHead(const std::string& embedding,
                           const std::string& folder, FoundTensors& found) {
  const auto head = found.extract(kHfHeadName);
  if (head.empty()) return absl::OkStatus();
  const FileTensor& kept =
      found.try_emplace(embedding, head.mapped()).first->second;
  ASSIGN_OR_RETURN(const std::string ours,
                   ChecksumOf(kept.file, kept.stored.bytes));
  ASSIGN_OR_RETURN(const std::string theirs,
                   ChecksumOf(head.mapped().file, head.mapped().stored.bytes));
  if (ours == theirs) return absl::OkStatus();
  return InvalidArgument(
      "{}: config.json ties the head to the embedding, but {} and {} differ. "
      "Set \"tie_word_embeddings\" to false.",
      folder, kHfHeadName, embedding);
}

absl::StatusOr<Piece> Match(const HfTensor& wanted, const FileTensor& found,
                            std::string_view config) {
  if (found.stored.shape != wanted.Shape()) {
    return InvalidArgument(
        "{0}: {1} has shape [{2}], but {4} calls for [{3}]. Use the {4} that "
        "came with the weights.",
        found.file.path(), wanted.name, fmt::join(found.stored.shape, ", "),
        fmt::join(wanted.Shape(), ", "), config);
  }
  for (const DType dtype : {DType::kF32, DType::kBF16, DType::kF16}) {
    if (NameOf(dtype) == found.stored.dtype)
      return Piece{found, dtype, wanted.elements,
                   wanted.layout == HfTensor::Layout::kTransposed};
  }
  return InvalidArgument(
      "{}: {} has type {}, but Lockstep reads F32, BF16 and F16. Use the "
      "unquantized model.",
      found.file.path(), wanted.name, found.stored.dtype);
}

// `elements` counts from the piece's start, in our order.
absl::Status ReadPiece(const Piece& piece, Range elements, float* out) {
  const Range stored = piece.found.stored.bytes;
  const int64_t width = SizeOf(piece.dtype);
  ASSIGN_OR_RETURN(
      const std::string bytes,
      piece.found.file.Read(
          piece.transposed
              ? stored
              : Range{elements.begin * width, elements.end * width}.Shifted(
                    stored.begin)));
  if (piece.transposed) {
    const int64_t inputs = piece.found.stored.shape[0];
    const int64_t outputs = piece.found.stored.shape[1];
    for (int64_t i = elements.begin; i < elements.end; ++i) {
      *out++ = static_cast<float>(LoadElement(
          bytes.data(), piece.dtype, i % inputs * outputs + i / inputs));
    }
  } else {
    ConvertElements(bytes.data(), piece.dtype, out, DType::kF32,
                    elements.size());
  }
  return absl::OkStatus();
}

// `config` names what decided the tensors, for errors.
absl::StatusOr<HfWeights> MatchAll(const std::vector<HfTensor>& tensors,
                                   FoundTensors found,
                                   const std::string& folder,
                                   std::string_view config) {
  const auto pieces =
      std::make_shared<std::map<std::string, std::vector<Piece>>>();
  for (const HfTensor& wanted : tensors) {
    const auto stored = found.extract(wanted.name);
    if (stored.empty()) {
      return InvalidArgument(
          "{}: the tensor {} is missing. Check that the weights are whole and "
          "belong to this {}.",
          folder, wanted.name, config);
    }
    ASSIGN_OR_RETURN((*pieces)[wanted.parameter->name].emplace_back(),
                     Match(wanted, stored.mapped(), config));
  }
  if (!found.empty()) {
    return InvalidArgument(
        "{0}: {2} has no place for the tensor {1}. Use the {2} that came with "
        "the weights.",
        found.begin()->second.file.path(), found.begin()->first, config);
  }
  HfWeights weights;
  weights.source = [pieces](const Parameter& parameter, Range elements,
                            float* out) {
    const auto own = pieces->find(parameter.name);
    if (own == pieces->end()) return absl::OkStatus();
    for (const Piece& piece : own->second) {
      const Range part = Intersection(elements, piece.elements);
      if (part.size() > 0)
        RETURN_IF_ERROR(ReadPiece(piece, part.Shifted(-piece.elements.begin),
                                  out + part.begin - elements.begin));
    }
    return absl::OkStatus();
  };
  weights.checksum = [pieces]() -> absl::StatusOr<std::string> {
    Checksum checksum;
    for (const auto& [name, parts] : *pieces) {
      for (const Piece& piece : parts) {
        ASSIGN_OR_RETURN(
            const std::string part,
            ChecksumOf(piece.found.file, piece.found.stored.bytes));
        checksum.Add(part);
      }
    }
    return checksum.Hex();
  };
  return weights;
}

// The file has one tensor of rows for a table, in the order of its list of
// tokens. This cuts it into the stretches that each lie in one of our overlays.
absl::Status CutTokenRows(const std::string& name, const Parameter& table,
                          const std::vector<int64_t>& ids, FoundTensors& found,
                          std::vector<HfTensor>& wanted) {
  const auto entry = found.extract(name);
  if (entry.empty()) return absl::OkStatus();
  const FileTensor& whole = entry.mapped();
  const int64_t count = std::ssize(ids);
  RETURN_IF_ERROR(Match({name, &table, {0, count * table.cols}}, whole,
                        "adapter_config.json and model")
                      .status());
  for (int64_t begin = 0, end = 0; begin < count; begin = end) {
    const auto overlay =
        std::ranges::find_if(table.overlays, [&](const Overlay& candidate) {
          return candidate.rows.begin <= ids[begin] &&
                 ids[begin] < candidate.rows.end;
        });
    if (overlay == table.overlays.end())
      return FailedPrecondition(
          "{} has changed since the job was submitted. Submit the job again.",
          whole.file.path());
    for (end = begin + 1; end < count && ids[end] == ids[end - 1] + 1 &&
                          ids[end] < overlay->rows.end;)
      ++end;
    const int64_t row_bytes = whole.stored.bytes.size() / count;
    FileTensor part = whole;
    part.stored.shape[0] = end - begin;
    part.stored.bytes = Range{begin * row_bytes, end * row_bytes}.Shifted(
        whole.stored.bytes.begin);
    wanted.push_back({fmt::format("{}[{}]", name, begin), overlay->parameter,
                      Range{0, (end - begin) * table.cols}.Shifted(
                          (ids[begin] - overlay->rows.begin) * table.cols)});
    found.emplace(wanted.back().name, std::move(part));
  }
  return absl::OkStatus();
}

}  // namespace

std::string Wrapping::StoredName(const std::string& name) const {
  return has_published_names ? PublishedNameOf(name) : name;
}

absl::StatusOr<HfWeights> OpenHfWeights(const std::string& folder,
                                        const v1::ModelShape& shape,
                                        const PeftAdapter* adapter) {
  Wrapping wrapping;
  ASSIGN_OR_RETURN(FoundTensors found, FindTensors(folder, shape, wrapping));
  v1::ModelShape stored = shape;
  if (shape.has_added_tokens())
    stored.set_vocab_size(shape.added_tokens().stored_vocab_size());
  const ModelDescription model(stored);
  const std::vector<HfTensor>& tensors = model.inventory.model_tensors();
  if (adapter != nullptr && !adapter->tables.empty()) {
    if (shape.tied_head()) {
      found.erase(kHfHeadName);
      found.erase(tensors.front().name);
    }
    for (const auto& [name, table] : adapter->tables)
      found.insert_or_assign(name, FileTensor{adapter->file, table});
  }
  if (shape.tied_head())
    RETURN_IF_ERROR(MergeTiedHead(tensors.front().name, folder, found));
  ASSIGN_OR_RETURN(HfWeights weights,
                   MatchAll(tensors, std::move(found), folder, "config.json"));
  weights.wrapping = std::move(wrapping);
  return weights;
}

absl::StatusOr<HfWeights> OpenPeftWeights(const PeftAdapter& adapter,
                                          const ModelDescription& model) {
  FoundTensors found;
  for (const auto& [name, stored] : adapter.tensors)
    found.emplace(name, FileTensor{adapter.file, stored});
  std::vector<HfTensor> wanted;
  for (const HfTensor& tensor : model.inventory.adapter_tensors()) {
    const Parameter& parameter = *tensor.parameter;
    if (parameter.role == ParameterRole::kAdapter) wanted.push_back(tensor);
    if (parameter.slice_of != nullptr)
      RETURN_IF_ERROR(CutTokenRows(tensor.name, *parameter.slice_of,
                                   adapter.trained_tokens, found, wanted));
  }
  return MatchAll(wanted, std::move(found), ParentFolder(adapter.file.path()),
                  "adapter_config.json and model");
}

}  // namespace lockstep
