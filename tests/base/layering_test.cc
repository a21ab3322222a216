// Holds the include graph to the table in docs/architecture.md.
#include <algorithm>
#include <filesystem>
#include <map>
#include <regex>
#include <set>
#include <sstream>

#include "tests/support/files.h"
#include "tests/support/status_matchers.h"

namespace lockstep {
namespace {

// Calls `check` with each source file of a folder and each of its lines.
template <typename Check>
void ForEachLine(const std::string& folder, const Check& check) {
  int count = 0;
  for (const auto& entry :
       std::filesystem::recursive_directory_iterator(SourcePath(folder))) {
    if (!std::set<std::string>{".cc", ".cu", ".h"}.contains(
            entry.path().extension()))
      continue;
    std::istringstream text(Contents(entry.path()));
    for (std::string line; std::getline(text, line);) {
      check(entry.path().lexically_relative(SourcePath("")).string(), line);
      ++count;
    }
  }
  EXPECT_GT(count, 0) << folder;
}

// The same, with each thing that the file includes.
template <typename Check>
void ForEachInclude(const std::string& folder, const Check& check) {
  ForEachLine(folder, [&](const std::string& file, const std::string& line) {
    if (line.starts_with("#include "))
      check(file, line.substr(10, line.find_first_of("\">", 10) - 10));
  });
}

TEST(Layering, TheEngineKnowsNoFilesAndLayersKnowNoStore) {
  ForEachInclude("worker/engine", [](const std::string& file,
                                     const std::string& header) {
    EXPECT_TRUE(!header.starts_with("worker/") ||
                header.starts_with("worker/engine/"))
        << file << " includes " << header;
    EXPECT_FALSE(header.starts_with("fit/")) << file << " includes " << header;
    if (!file.starts_with("worker/engine/layers/") &&
        !file.starts_with("worker/engine/linear/"))
      return;
    EXPECT_TRUE(!header.starts_with("worker/engine/stores/") ||
                header.ends_with("/parameter_access.h"))
        << file << " includes " << header;
  });
}

// The rest of a ModelShape is what a job adds to the model, or names it by.
TEST(Layering, OnlyTheModelFolderReadsAShapesArchitecture) {
  std::string fields;
  std::istringstream proto(
      Contents(SourcePath("proto/lockstep/v1/model_shape.proto")));
  const std::set<std::string> others = {
      "family",    "wrapper",      "vocab_size",     "max_positions",
      "tied_head", "added_tokens", "trained_tokens", "adapter_holds_tables"};
  const std::regex field(R"(^  \w[\w. ]* (\w+) = \d+;)");
  for (std::string line; std::getline(proto, line);) {
    if (std::smatch found;
        std::regex_search(line, found, field) && !others.contains(found[1]))
      fields += (fields.empty() ? "" : "|") + found[1].str();
  }
  ASSERT_THAT(fields, testing::HasSubstr("head_size"));
  const std::regex read(R"(shape(_|\(\))?(\.|->)(has_)?()" + fields + R"()\()");
  for (const char* folder :
       {"cli", "config", "data", "output", "fit", "plan", "server", "worker"}) {
    ForEachLine(folder, [&](const std::string& file, const std::string& line) {
      EXPECT_FALSE(line.find("shape") != std::string::npos &&
                   std::regex_search(line, read))
          << file << ": " << line;
    });
  }
}

TEST(Layering, TheServersFoldersHaveNoCircle) {
  const std::vector<std::string> lowest_first = {
      "diagnosis", "cluster", "access", "tracking",
      "uploads",   "monitor", "agent",  "coordinator"};
  const auto level = [&](const std::string& path) {
    return std::ranges::find_if(
               lowest_first,
               [&](const std::string& folder) {
                 return path.starts_with("server/" + folder + "/");
               }) -
           lowest_first.begin();
  };
  ForEachInclude("server", [&](const std::string& file,
                               const std::string& header) {
    EXPECT_TRUE(!header.starts_with("server/") || level(header) <= level(file))
        << file << " includes " << header;
  });
}

TEST(Layering, FoldersIncludeOnlyWhatLiesBelowThem) {
  const std::map<std::string, std::set<std::string>> allowed = {
      {"base", {}},
      {"proto", {"base"}},
      {"hub", {"base"}},
      {"store", {"base"}},
      {"output", {"base", "proto"}},
      {"model", {"base", "proto"}},
      {"config", {"base", "proto", "hub", "model", "output"}},
      {"plan", {"base", "proto", "model", "config"}},
      {"fit", {"base", "proto", "model", "config", "plan"}},
      {"data", {"base", "proto"}},
      {"kernels", {"base"}},
      {"comm", {"base", "kernels"}},
      {"worker",
       {"base", "proto", "hub", "model", "config", "plan", "fit", "data",
        "kernels", "comm", "output", "store"}},
      {"server",
       {"base", "proto", "hub", "output", "model", "config", "plan", "fit",
        "data", "store"}},
      {"cli",
       {"base", "proto", "hub", "model", "config", "plan", "fit", "data",
        "output", "server", "store"}}};
  const std::set<std::string> rpc_files = {
      "cli/client.cc",
      "proto/rpc.cc",
      "proto/rpc.h",
      "server/agent/agent.cc",
      "server/coordinator/cluster_service.cc",
      "server/coordinator/job_service.cc",
      "server/coordinator/local_gate.cc",
      "server/coordinator/local_gate.h",
      "server/coordinator/server.cc",
      "server/coordinator/services.h"};
  for (const auto& layer : allowed) {
    ForEachInclude(
        layer.first, [&](const std::string& file, const std::string& header) {
          std::string owner = header.substr(0, header.find('/'));
          if (owner == "lockstep") owner = "proto";
          const bool ours = allowed.contains(owner) || owner == "tests";
          const bool dry_runs =
              file.starts_with("fit/") && header.starts_with("worker/engine/");
          EXPECT_TRUE(!ours || dry_runs || owner == layer.first ||
                      layer.second.contains(owner))
              << file << " includes " << header;
          const bool rpc = header.find("grpc") != std::string::npos ||
                           header == "proto/rpc.h";
          EXPECT_TRUE(!rpc || rpc_files.contains(file))
              << file << " includes " << header;
        });
  }
}

}  // namespace
}  // namespace lockstep
