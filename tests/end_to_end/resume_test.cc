#include <algorithm>
#include <csignal>
#include <cstring>
#include <filesystem>
#include <map>
#include <thread>

#include "lockstep/internal/storage.pb.h"
#include "tests/end_to_end/command.h"

namespace lockstep {
namespace {

using testing::DoubleNear;
using testing::Pointwise;

class Resume : public JobTest {
 protected:
  // Starts the job, and signals `lockstep run` once it is past `step`.
  Result Interrupt(const Arguments& settings, size_t step, int signal) {
    Command run(With("run", settings));
    EXPECT_TRUE(Eventually([&] { return Metrics().size() > step; }))
        << run.ErrorsSoFar();
    run.process().Signal(signal);
    // As `timeout` does. It must not be taken for a second, impatient request.
    std::this_thread::sleep_for(std::chrono::milliseconds(2));
    run.process().Signal(signal);
    return run.Finish();
  }

  std::vector<std::string> Checkpoints() const {
    std::vector<std::string> names;
    for (const auto& entry : std::filesystem::recursive_directory_iterator(
             folder_.Path("out/checkpoints"))) {
      if (entry.path().filename() == "manifest.json")
        names.push_back(entry.path().parent_path().filename());
    }
    std::sort(names.begin(), names.end());
    return names;
  }

  // From TensorBoard's files, in the order that it reads them.
  std::vector<float> EventLosses() const {
    std::vector<float> losses;
    const std::string events = folder_.Path("out/tensorboard");
    for (const std::string& name : ValueOf(ListFolder(events))) {
      const std::string file = Contents(JoinPath(events, name));
      // As TensorFlow starts a file: the length 24, and its masked checksum.
      EXPECT_EQ(file.substr(0, 12),
                std::string("\x18\0\0\0\0\0\0\0\xa3\x7f\x4b\x22", 12));
      uint64_t length = 0;
      for (size_t at = 0; at < file.size(); at += length + 16) {
        std::memcpy(&length, &file[at], sizeof(length));
        internal::TensorBoardEvent event;
        EXPECT_TRUE(event.ParseFromString(file.substr(at + 12, length)));
        if (!event.has_summary()) continue;
        losses.push_back(event.summary().value(0).simple_value());
        EXPECT_EQ(event.step(), losses.size());
      }
    }
    return losses;
  }

  void FlipAByte(const std::string& name) const {
    std::string bytes = Contents(folder_.Path(name));
    bytes[bytes.size() - 9] ^= 1;
    folder_.Write(name, bytes);
  }
};

class ResumeIn : public Resume,
                 public testing::WithParamInterface<std::string> {};

INSTANTIATE_TEST_SUITE_P(Precision, ResumeIn,
                         testing::Values("fp32", "bf16", "fp16"),
                         [](const auto& test) { return test.param; });

TEST_P(ResumeIn, StoppedAndKilledRunsEndWithTheSameBits) {
  Arguments job = {
      "training={steps: 400, loss_scale: {growth_steps: 7}, precision: " +
          GetParam() + "}",
      "data.shuffle=true", "resources.workers=2", "checkpoint.every_steps=50"};
  EXPECT_TRUE(Exited(Interrupt(job, 3, SIGINT), 1,
                     {"Stopped after step", "same command"}));
  const size_t first_stop = Metrics().size();
  EXPECT_EQ(Checkpoints().back(), fmt::format("step-{:08}", first_stop));
  EXPECT_TRUE(Exited(Interrupt(job, first_stop + 3, SIGTERM), 1,
                     {fmt::format("Resuming from step {}.", first_stop)}));
  EXPECT_EQ(Interrupt(job, Metrics().size() + 60, SIGKILL).exit_code,
            128 + SIGKILL);
  EXPECT_FALSE(PathExists(folder_.Path("out/model")));
  ASSERT_TRUE(Succeeded(Run(job)));

  job.push_back(Set("output_dir", "unbroken"));
  ASSERT_TRUE(Succeeded(Run(job)));
  EXPECT_TRUE(Weights() == Weights("unbroken"));
  EXPECT_EQ(Column("step"), Column("step", "unbroken"));
  EXPECT_EQ(Column("loss"), Column("loss", "unbroken"));
  EXPECT_THAT(EventLosses(), Pointwise(testing::FloatEq(), Column("loss")));
}

// Short enough for ThreadSanitizer, and the saver's thread is never idle.
TEST_F(Resume, SavingAtEveryStepBesideValidationChangesNoBit) {
  const Arguments job = {"training.steps=12", "resources.workers=2",
                         "tuning.sharding=optimizer",
                         "data.validation=" + Golden("tokens.bin"),
                         "evaluation={every_steps: 2, max_sequences: 4}"};
  Arguments saving = job;
  saving.push_back("checkpoint={every_steps: 1, keep: 2, keep_best: 1}");
  // On a quick machine it may end before the signal comes.
  EXPECT_LE(Interrupt(saving, 3, SIGTERM).exit_code, 1);
  ASSERT_TRUE(Succeeded(Run(saving)));
  EXPECT_THAT(Checkpoints(), testing::Contains("step-00000012"));

  Arguments unbroken = job;
  unbroken.push_back(Set("output_dir", "unbroken"));
  ASSERT_TRUE(Succeeded(Run(unbroken)));
  EXPECT_TRUE(Weights() == Weights("unbroken"));
  EXPECT_EQ(Column("loss"), Column("loss", "unbroken"));
}

TEST_F(Resume, AnyLayoutResumesAnyOther) {
  ASSERT_TRUE(Succeeded(
      Run({"schedule.kind=constant", Set("output_dir", "unbroken")})));
  int steps = 0;
  for (const auto& [workers, sharding] : {std::pair{3, "gradients"},
                                          {1, "none"},
                                          {2, "weights"},
                                          {3, "none"},
                                          {4, "gradients, shard_group: 2"},
                                          {3, "optimizer"},
                                          {4, "weights, shard_group: 2"},
                                          {3, "weights"},
                                          {2, "none"},
                                          {1, "weights"}}) {
    ASSERT_TRUE(Succeeded(Run(
        {"schedule.kind=constant", fmt::format("training.steps={}", steps += 2),
         fmt::format("resources.workers={}", workers),
         fmt::format("tuning={{sharding: {}, bucket_mib: {}, recompute: {}}}",
                     sharding, steps * 0.002,
                     steps % 4 == 0 ? "blocks" : "none")})));
  }
  EXPECT_THAT(Column("loss"),
              Pointwise(DoubleNear(1e-4), Column("loss", "unbroken")));
  EXPECT_EQ(ValueOf(ListFolder(folder_.Path("out/models"))).size(), 1);
}

TEST_F(Resume, AFinishedJobIsLeftAsItIs) {
  ASSERT_TRUE(Succeeded(Run({"checkpoint={every_steps: 3, keep: 2}"})));
  EXPECT_THAT(Checkpoints(),
              testing::ElementsAre("step-00000018", "step-00000020"));
  const std::string metrics = Contents(folder_.Path("out/metrics.jsonl"));
  const auto model = std::filesystem::read_symlink(folder_.Path("out/model"));
  EXPECT_TRUE(Exited(Run(), 0, {"already done"}));
  EXPECT_TRUE(Exited(Run({"training.steps=10"}), 1, {"already at step 20"}));
  ASSERT_OK(RemoveRecursively(folder_.Path("out/checkpoints")));
  EXPECT_TRUE(Exited(Run(), 1, {"finished model", "no checkpoint"}));
  EXPECT_EQ(Contents(folder_.Path("out/metrics.jsonl")), metrics);
  EXPECT_EQ(std::filesystem::read_symlink(folder_.Path("out/model")), model);
}

TEST_F(Resume, ADamagedCheckpointFallsBackButNeverToTheStart) {
  ASSERT_TRUE(Succeeded(Run({"checkpoint={every_steps: 10, keep: 9}"})));
  const std::string weights = Weights();
  FlipAByte(
      "out/checkpoints/attempt-0001/step-00000020/rank-00000.safetensors");
  ASSERT_OK(RemoveRecursively(folder_.Path("out/model")));
  EXPECT_TRUE(
      Exited(Run(), 0,
             {"damaged checkpoint", "step-00000020", "Resuming from step 10"}));
  EXPECT_TRUE(Weights() == weights);
  EXPECT_EQ(Metrics().size(), 20);

  const std::string manifest =
      "out/checkpoints/attempt-0002/step-00000020/manifest.json";
  Json edited = ValueOf(ReadJsonObject(folder_.Path(manifest)));
  edited["updates"] = 21;
  folder_.Write(manifest, edited.dump());
  folder_.Write(
      "out/checkpoints/attempt-0001/step-00000010/rank-00000.safetensors", "");
  EXPECT_TRUE(Exited(Run(), 1, {"Every checkpoint", "damaged"}));
  EXPECT_EQ(Metrics().size(), 20);
}

TEST_F(Resume, TwoWorkersSaveTheSameFilesWhateverTheirBuckets) {
  const auto saved = [&](const std::string& mib) {
    EXPECT_TRUE(Succeeded(
        Run({"resources.workers=2", "training.steps=2",
             "tuning.bucket_mib=" + mib, Set("output_dir", "mib " + mib)})));
    const std::string step =
        folder_.Path("mib " + mib + "/checkpoints/attempt-0001/step-00000002");
    std::map<std::string, std::string> files;
    for (const std::string& name : ValueOf(ListFolder(step)))
      files[name] = Contents(JoinPath(step, name));
    files.erase("manifest.json");  // It has its folder's id.
    return files;
  };
  const auto by_matrix = saved("0.001");
  EXPECT_EQ(by_matrix.size(), 2);
  for (const char* mib : {"0.015625", "0.03125", "1000"})
    EXPECT_TRUE(saved(mib) == by_matrix) << mib;
}

TEST_F(Resume, AHalfWrittenEventIsDropped) {
  ASSERT_TRUE(Succeeded(Run({"training.steps=3"})));
  const std::string name =
      "out/tensorboard/" +
      ValueOf(ListFolder(folder_.Path("out/tensorboard"))).at(0);
  const std::string whole = Contents(folder_.Path(name));
  folder_.Write(name, whole + whole.substr(0, 20));
  ASSERT_TRUE(Succeeded(Run({"training.steps=5"})));
  EXPECT_THAT(EventLosses(), Pointwise(testing::FloatEq(), Column("loss")));
}

TEST_F(Resume, ANewerFormatIsRefused) {
  ASSERT_TRUE(Succeeded(Run({"checkpoint.every_steps=10"})));
  for (const char* name :
       {"out/checkpoints/attempt-0001/step-00000020/manifest.json",
        "out/lockstep-output.json"}) {
    Json json = ValueOf(ReadJsonObject(folder_.Path(name)));
    json["format_version"] = 99;
    folder_.Write(name, json.dump());
    EXPECT_TRUE(Exited(Run(), 1, {name, "version 99", "Upgrade"}));
  }
}

TEST_F(Resume, ASecondRunOnALiveFolderIsRefused) {
  Command first(With("run", {"training.steps=1000000"}));
  ASSERT_TRUE(Eventually([&] { return !Metrics().empty(); }));
  EXPECT_TRUE(
      Exited(Run({"training.steps=1000000"}), 1, {"in use by another job"}));
  first.process().Signal(SIGINT);
  EXPECT_TRUE(Exited(first.Finish(), 1, {"Stopped after step"}));
}

// tests/stored holds what each released format version wrote. Never rewrite it.
TEST_F(Resume, WhatVersion1StoredStillResumes) {
  std::filesystem::copy(SourcePath("tests/stored/v1"), folder_.Path("v1"),
                        std::filesystem::copy_options::recursive);
  job_file_ = folder_.Path("v1/job.yaml");
  ASSERT_TRUE(Exited(Run({"training.steps=12"}), 0, {"Resuming from step 6"}));

  const std::string name = "v1/out/bucket-choices.json";
  const std::string stored =
      Contents(SourcePath("tests/stored/bucket-choices-v1.json"));
  folder_.Write(name, stored);
  ASSERT_TRUE(Succeeded(Run({"training.steps=13", "resources.workers=2"})));
  EXPECT_EQ(Contents(folder_.Path(name)), stored);
}

}  // namespace
}  // namespace lockstep
