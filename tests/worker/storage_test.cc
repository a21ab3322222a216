#include "base/file.h"
#include "base/json.h"
#include "model/safetensors.h"
#include "tests/worker/tiny_job.h"
#include "worker/storage/hugging_face/hf_export.h"
#include "worker/storage/hugging_face/hf_weights.h"
#include "worker/storage/job_exports.h"
#include "worker/storage/output_folder.h"

namespace lockstep {
namespace {

// A copy of a golden model whose tensors a test can change.
class EditedModel {
 public:
  explicit EditedModel(const std::string& family)
      : job_(TinyJob(family, "")),
        file_(ValueOf(SafetensorsFile::Open(
            JoinPath(job_.spec().model().path(), "model.safetensors")))) {}

  StoredTensors& tensors() { return file_.tensors; }

  absl::StatusOr<std::string> Checksum() {
    std::vector<TensorHeading> headings;
    std::string data;
    for (const auto& [name, tensor] : file_.tensors) {
      headings.push_back({name, DType::kBF16, tensor.shape});
      data += ValueOf(file_.file.Read(tensor.bytes));
    }
    folder_.Write("model.safetensors", SafetensorsHeader(headings) + data);
    ASSIGN_OR_RETURN(const HfWeights weights,
                     OpenHfWeights(folder_.path(), job_.shape()));
    return weights.checksum();
  }

 private:
  TempFolder folder_;
  v1::ResolvedJob job_;
  SafetensorsFile file_;
};

TEST(HfWeights, ReadsOpenAisNamesAndSkipsTheirMasks) {
  EditedModel model("gpt2");
  const auto original = model.Checksum();
  StoredTensors bare;
  for (const auto& [name, tensor] : model.tensors())
    bare[name.substr(name.find('.') + 1)] = tensor;
  bare["h.0.attn.bias"] = bare["ln_f.bias"];
  model.tensors() = bare;
  EXPECT_EQ(model.Checksum(), original);
}

TEST(HfWeights, ATiedHeadMayBeStoredUnderEitherNameButMustAgree) {
  EditedModel model("llama");
  const auto original = model.Checksum();
  const StoredTensor embedding = model.tensors()["lm_head.weight"] =
      model.tensors().at("model.embed_tokens.weight");
  EXPECT_EQ(model.Checksum(), original);
  model.tensors().erase("model.embed_tokens.weight");
  EXPECT_EQ(model.Checksum(), original);
  model.tensors()["model.embed_tokens.weight"] = {
      embedding.dtype, embedding.shape, embedding.bytes.Shifted(-2)};
  EXPECT_TRUE(FailsWith(model.Checksum(), {"differ", "tie_word_embeddings"}));
}

TEST(HfWeights, NamesTheTensorThatDoesNotFit) {
  EditedModel model("mistral");
  const StoredTensor norm =
      model.tensors()["model.layers.9.input_layernorm.weight"] =
          model.tensors().at("model.norm.weight");
  EXPECT_TRUE(
      FailsWith(model.Checksum(),
                {"no place for", "model.layers.9.input_layernorm.weight"}));
  model.tensors()["lm_head.weight"] = norm;
  EXPECT_TRUE(FailsWith(model.Checksum(),
                        {"lm_head.weight has shape [32]", "[261, 32]"}));
  model.tensors().erase("model.norm.weight");
  EXPECT_TRUE(FailsWith(model.Checksum(), {"model.norm.weight is missing"}));
}

TEST(HfExport, ShardedFilesHoldWhatTransformersWrote) {
  for (const std::string family : {"gpt2", "llama", "qwen2"}) {
    const TempFolder folder;
    const v1::ResolvedJob job = TinyJob(family, "");
    const HfWeights original =
        ValueOf(OpenHfWeights(job.spec().model().path(), job.shape()));
    ASSERT_OK(ExportModel({.trained = original.source}, job, {},
                          {.max_file_bytes = 20'000}, folder.path()));

    const Json index =
        ValueOf(ReadJsonObject(folder.Path("model.safetensors.index.json")));
    const auto theirs = ValueOf(SafetensorsFile::Open(
        JoinPath(job.spec().model().path(), "model.safetensors")));
    EXPECT_EQ(index["weight_map"].size(), theirs.tensors.size());
    for (const auto& [name, tensor] : theirs.tensors) {
      const auto ours = ValueOf(SafetensorsFile::Open(
          folder.Path(index["weight_map"].at(name).get<std::string>())));
      EXPECT_EQ(ours.tensors.at(name).shape, tensor.shape) << name;
      EXPECT_TRUE(ValueOf(ours.file.Read(ours.tensors.at(name).bytes)) ==
                  ValueOf(theirs.file.Read(tensor.bytes)))
          << name;
    }
    EXPECT_EQ(ValueOf(OpenHfWeights(folder.path(), job.shape())).checksum(),
              original.checksum());
  }
}

TEST(OutputFolder, AnAttemptThatSeesALaterOneChangesNothing) {
  const TempFolder folder;
  const OutputFolder output = ValueOf(OutputFolder::Claim(folder.path(), {}));
  const std::string old =
      folder.Write("checkpoints/attempt-0001/step-00000001/manifest.json", "");
  folder.Write("checkpoints/attempt-0002/step-00000002/manifest.json", "");
  EXPECT_TRUE(FailsWith(output.Prune({}), {"later start"}));
  EXPECT_TRUE(FailsWith(
      JobExports(output).Write(1, /*adapter_only=*/false, CreateFolder),
      {"later start"}));
  EXPECT_TRUE(PathExists(old));
  EXPECT_FALSE(PathExists(folder.Path("model")));
}

}  // namespace
}  // namespace lockstep
