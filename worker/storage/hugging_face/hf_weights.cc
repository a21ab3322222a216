#include "worker/storage/hugging_face/hf_weights.h"

#include <fmt/format.h>

#include <algorithm>
#include <memory>
#include <set>

#include "base/checksum.h"
#include "base/file.h"
#include "base/json.h"
#include "base/mxfp4.h"
#include "model/expert_names.h"
#include "model/family.h"
#include "model/hf_config.h"
#include "model/peft.h"
#include "model/safetensors.h"
#include "model/wrapped_names.h"

namespace lockstep {
namespace {

constexpr const char* kHfHeadName = "lm_head.weight";

using FoundTensors = std::map<std::string, FileTensor>;

// Each parameter's tensors, by its name and in the order of their elements.
struct PlacedTensors {
  std::map<std::string, std::vector<PlacedTensor>> by_parameter;
  TensorReader reader;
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
  const bool is_wrapped = !shape.wrapper().empty();
  FoundTensors found;
  for (const std::string& file_name : files) {
    ASSIGN_OR_RETURN(const SafetensorsFile file,
                     SafetensorsFile::Open(JoinPath(folder, file_name)));
    for (const auto& [name, stored] : file.tensors) {
      if (IsHfBuffer(name)) continue;
      std::string full =
          is_wrapped ? ModuleNameOf(name) : UnwrappedNameOf(name);
      if (is_wrapped && full != name) wrapping.has_published_names = true;
      const bool is_language =
          full.starts_with(prefix) || full.starts_with("lm_head.");
      if (!is_language && is_wrapped) {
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

FoundTensors TakeTensorsOf(const std::string& module, FoundTensors& found) {
  const std::string start = module + ".";
  FoundTensors taken;
  for (auto next = found.lower_bound(start);
       next != found.end() && next->first.starts_with(start);)
    taken.insert(found.extract(next++));
  return taken;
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

absl::Status CheckShape(const std::string& name, const FileTensor& found,
                        const std::vector<int64_t>& shape,
                        std::string_view config) {
  if (found.stored.shape == shape) return absl::OkStatus();
  return InvalidArgument(
      "{0}: {1} has shape [{2}], but {4} calls for [{3}]. Use the {4} that "
      "came with the weights.",
      found.file.path(), name, fmt::join(found.stored.shape, ", "),
      fmt::join(shape, ", "), config);
}

absl::StatusOr<PlacedTensor> Match(const HfTensor& wanted,
                                   const FileTensor& found,
                                   std::string_view config) {
  RETURN_IF_ERROR(CheckShape(wanted.name, found, wanted.Shape(), config));
  std::optional<StoredOrder> order;
  if (wanted.layout != HfTensor::Layout::kAsIs) order.emplace(wanted);
  for (const DType dtype : {DType::kF32, DType::kBF16, DType::kF16}) {
    if (NameOf(dtype) == found.stored.dtype)
      return PlacedTensor{found, dtype, wanted.elements, order};
  }
  return InvalidArgument(
      "{}: {} has type {}, but Lockstep reads F32, BF16 and F16. Use the "
      "unquantized model.",
      found.file.path(), wanted.name, found.stored.dtype);
}

// Takes the wanted tensors out of those that a folder has.
struct TensorMatcher {
  absl::StatusOr<FileTensor> Take(const std::string& name) {
    auto entry = found.extract(name);
    if (!entry.empty()) return std::move(entry.mapped());
    return InvalidArgument(
        "{}: the tensor {} is missing. Check that the weights are whole and "
        "belong to this {}.",
        folder, name, config);
  }

  absl::StatusOr<FileTensor> TakeBytes(const std::string& name,
                                       const std::vector<int64_t>& shape) {
    ASSIGN_OR_RETURN(FileTensor tensor, Take(name));
    RETURN_IF_ERROR(CheckShape(name, tensor, shape, config));
    if (tensor.stored.dtype == NameOf(DType::kU8)) return tensor;
    return InvalidArgument(
        "{}: {} has type {}, but MXFP4 is stored as U8. Download the model "
        "again.",
        tensor.file.path(), name, tensor.stored.dtype);
  }

  absl::StatusOr<PlacedTensor> TakeMxfp4(const HfTensor& wanted) {
    if (found.contains(wanted.name))
      return InvalidArgument(
          "{}: {} is not in MXFP4, though config.json says so. Remove its "
          "\"quantization_config\".",
          folder, wanted.name);
    const Parameter& parameter = *wanted.parameter;
    std::vector<int64_t> shape = {parameter.experts, parameter.outputs(),
                                  parameter.cols / kMxfp4Block};
    ASSIGN_OR_RETURN(const FileTensor scales,
                     TakeBytes(wanted.name + "_scales", shape));
    shape.push_back(kMxfp4Block / 2);
    ASSIGN_OR_RETURN(const FileTensor blocks,
                     TakeBytes(wanted.name + "_blocks", shape));
    return PlacedTensor{blocks, DType::kU8, wanted.elements,
                        StoredOrder(wanted), scales};
  }

  absl::StatusOr<PlacedTensor> Place(const HfTensor& wanted) {
    if (experts_in_mxfp4 && wanted.parameter->experts > 0 &&
        !wanted.parameter->is_vector())
      return TakeMxfp4(wanted);
    ASSIGN_OR_RETURN(const FileTensor tensor, Take(wanted.name));
    return Match(wanted, tensor, config);
  }

  FoundTensors found;
  std::string folder;
  std::string_view config;  // What decided the tensors, for errors.
  bool experts_in_mxfp4 = false;
};

absl::Status ReadPlaced(PlacedTensors& placed, const Parameter& parameter,
                        Range elements, float* out) {
  const auto own = placed.by_parameter.find(parameter.name);
  if (own == placed.by_parameter.end()) return absl::OkStatus();
  auto tensor =
      std::ranges::partition_point(own->second, [&](const PlacedTensor& other) {
        return other.elements.end <= elements.begin;
      });
  for (; tensor != own->second.end() && tensor->elements.begin < elements.end;
       ++tensor) {
    const Range part = Intersection(elements, tensor->elements);
    RETURN_IF_ERROR(placed.reader.Read(*tensor,
                                       part.Shifted(-tensor->elements.begin),
                                       out + (part.begin - elements.begin)));
  }
  return absl::OkStatus();
}

absl::StatusOr<HfWeights> MatchAll(const std::vector<HfTensor>& tensors,
                                   TensorMatcher matcher) {
  const auto placed = std::make_shared<PlacedTensors>();
  for (const HfTensor& wanted : tensors) {
    ASSIGN_OR_RETURN(
        placed->by_parameter[wanted.parameter->name].emplace_back(),
        matcher.Place(wanted));
  }
  if (!matcher.found.empty()) {
    const auto& [name, extra] = *matcher.found.begin();
    return InvalidArgument(
        "{0}: {2} has no place for the tensor {1}. Use the {2} that came with "
        "the weights.",
        extra.file.path(), name, matcher.config);
  }
  // Stored jobs have the checksum of the tensors in this order.
  const auto files = std::make_shared<std::vector<FileTensor>>();
  for (auto& [name, own] : placed->by_parameter) {
    for (const PlacedTensor& tensor : own) {
      files->push_back(tensor.found);
      if (tensor.mxfp4_scales) files->push_back(*tensor.mxfp4_scales);
    }
    std::ranges::sort(own, {}, [](const PlacedTensor& tensor) {
      return tensor.elements.begin;
    });
  }
  HfWeights weights;
  weights.source = [placed](const Parameter& parameter, Range elements,
                            float* out) {
    return ReadPlaced(*placed, parameter, elements, out);
  };
  weights.checksum = [files]() -> absl::StatusOr<std::string> {
    Checksum checksum;
    for (const FileTensor& tensor : *files) {
      ASSIGN_OR_RETURN(const std::string part,
                       ChecksumOf(tensor.file, tensor.stored.bytes));
      checksum.Add(part);
    }
    return checksum.Hex();
  };
  return weights;
}

// transformers 5 may save a layer's experts as it holds them, which is as we
// do. This cuts such tensors into the ones that the family is published with.
absl::Status CutFusedExperts(const std::vector<HfTensor>& wanted,
                             FoundTensors& found) {
  std::set<std::string> used;
  for (const HfTensor& tensor : wanted) {
    const Parameter& parameter = *tensor.parameter;
    const bool is_one_expert =
        parameter.experts > 0 && tensor.layout == HfTensor::Layout::kAsIs;
    if ((!is_one_expert && !parameter.is_router) || found.contains(tensor.name))
      continue;
    const auto whole = found.find(
        is_one_expert
            ? FusedNameOf(tensor.name.substr(0, tensor.name.rfind('.')))
            : WithMlpRenamed(tensor.name));
    if (whole == found.end()) continue;
    FileTensor part = whole->second;
    if (is_one_expert) {
      RETURN_IF_ERROR(
          CheckShape(whole->first, part,
                     {parameter.experts, parameter.outputs(), parameter.cols},
                     "config.json"));
      const int64_t width = part.stored.bytes.size() / parameter.size();
      part.stored.shape = tensor.Shape();
      part.stored.bytes =
          Range{tensor.elements.begin * width, tensor.elements.end * width}
              .Shifted(part.stored.bytes.begin);
    }
    used.insert(whole->first);
    found.emplace(tensor.name, std::move(part));
  }
  for (const std::string& name : used) found.erase(name);
  return absl::OkStatus();
}

// It may also save a module for each expert of a family that is published with
// them stacked. This is `tensors`, as the files have them.
std::vector<HfTensor> SplitStackedExperts(const std::vector<HfTensor>& tensors,
                                          const FoundTensors& found) {
  std::vector<HfTensor> wanted;
  for (const HfTensor& tensor : tensors) {
    if (tensor.layout != HfTensor::Layout::kStackedExperts ||
        !found.contains(ExpertsModuleOf(tensor.name) + ".0.down_proj.weight")) {
      wanted.push_back(tensor);
      continue;
    }
    const auto add = [&](const char* projection, Range outputs) {
      const Module module{
          .name = ExpertsModuleOf(tensor.name) + ".{}." + projection,
          .form = Module::Form::kEachExpert};
      std::ranges::move(
          TensorsOf(module, *tensor.parameter, outputs, /*transposed=*/false),
          std::back_inserter(wanted));
    };
    const int64_t outputs = tensor.parameter->outputs();
    if (tensor.name.ends_with(kFusedGateAndUp)) {
      add("gate_proj", {0, outputs / 2});
      add("up_proj", {outputs / 2, outputs});
    } else {
      add("down_proj", {0, outputs});
    }
  }
  return wanted;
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
  const std::vector<HfTensor> tensors =
      SplitStackedExperts(model.inventory.model_tensors(), found);
  if (adapter != nullptr && !adapter->tables.empty()) {
    const bool saves_tied_table =
        adapter->tables.contains(kHfHeadName) ||
        adapter->tables.contains(tensors.front().name);
    if (shape.tied_head() && saves_tied_table) {
      found.erase(kHfHeadName);
      found.erase(tensors.front().name);
    } else if (adapter->unties_head) {
      // The table that is not saved keeps what both had.
      for (const auto& [from, to] : {std::pair<std::string, std::string>{
                                         tensors.front().name, kHfHeadName},
                                     {kHfHeadName, tensors.front().name}}) {
        if (found.contains(from)) found.try_emplace(to, found.at(from));
      }
    }
    for (const auto& [name, table] : adapter->tables)
      found.insert_or_assign(name, FileTensor{adapter->file, table});
  }
  if (shape.tied_head())
    RETURN_IF_ERROR(MergeTiedHead(tensors.front().name, folder, found));
  RETURN_IF_ERROR(CutFusedExperts(tensors, found));
  // transformers ignores them, but other readers insist on them.
  for (const std::string& module : model.inventory.unused_modules())
    wrapping.other_tensors.merge(TakeTensorsOf(module, found));
  ASSIGN_OR_RETURN(HfWeights weights,
                   MatchAll(tensors, {std::move(found), folder, "config.json",
                                      StoresExpertsInMxfp4(shape)}));
  weights.wrapping = std::move(wrapping);
  return weights;
}

absl::StatusOr<HfWeights> OpenPeftWeights(const PeftAdapter& adapter,
                                          const ModelDescription& model) {
  FoundTensors found;
  for (const auto& [name, stored] : adapter.tensors)
    found.emplace(name, FileTensor{adapter.file, stored});
  for (const std::string& module : model.inventory.unused_modules())
    TakeTensorsOf(PeftTensorName(module, ""), found);
  std::vector<HfTensor> wanted;
  for (const HfTensor& tensor : model.inventory.adapter_tensors()) {
    const Parameter& parameter = *tensor.parameter;
    // Whole tables have taken the place of the model's.
    if (parameter.has_row_for_each_token) continue;
    if (parameter.slice_of != nullptr &&
        parameter.slice_of->has_row_for_each_token) {
      RETURN_IF_ERROR(CutTokenRows(tensor.name, *parameter.slice_of,
                                   adapter.trained_tokens, found, wanted));
    } else {
      wanted.push_back(tensor);
    }
  }
  return MatchAll(wanted, {std::move(found), ParentFolder(adapter.file.path()),
                           "adapter_config.json and model"});
}

}  // namespace lockstep
