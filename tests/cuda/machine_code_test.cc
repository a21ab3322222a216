// What nvcc made of the kernels: ptxas's report, and the disassembly.
#include <fcntl.h>
#include <unistd.h>

#include <map>
#include <sstream>

#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"
#include "base/subprocess.h"
#include "tests/cuda/wgmma_registers.h"
#include "tests/support/files.h"
#include "tests/support/status_matchers.h"

namespace lockstep {
namespace {

using Words = std::vector<std::string>;

Words Objects() { return absl::StrSplit(LOCKSTEP_CUDA_OBJECTS, '|'); }
Words Architectures() {
  return absl::StrSplit(LOCKSTEP_CUDA_ARCHITECTURES, '|');
}

bool Holds(const std::string& text, const std::string& part) {
  return text.find(part) != std::string::npos;
}

// Instances that take one element at a time serve only unaligned shapes.
bool IsOneByOne(const std::string& mangled) { return Holds(mangled, "Li1E"); }

bool IsHopperAttention(const std::string& mangled) {
  return Holds(mangled, "HopperForwardKernel") ||
         Holds(mangled, "HopperQueryGradientKernel") ||
         Holds(mangled, "HopperFusedGradientKernel") ||
         Holds(mangled, "HopperKeyGradientKernel");
}

// The others that are compiled for sm_90a have no producer and consumers.
bool HasWarpgroupRoles(const std::string& mangled) {
  return Holds(mangled, "Hopper") && !Holds(mangled, "SoftmaxStatsKernel") &&
         !Holds(mangled, "RoundQuerySums");
}

struct Resources {
  int stack = -1;
  int spill_stores = -1;
  int registers = -1;
  bool static_shared_memory = false;
};

// By architecture, then by mangled name.
std::map<std::string, std::map<std::string, Resources>> Reports() {
  std::map<std::string, std::map<std::string, Resources>> reports;
  for (const std::string& object : Objects()) {
    std::istringstream text(Contents(object + ".txt"));
    Resources unnamed;
    Resources* kernel = &unnamed;
    for (std::string line; std::getline(text, line);) {
      if (Holds(line, "Compiling entry function")) {
        const Words parts = absl::StrSplit(line, '\'');
        kernel = &reports[parts.at(3).substr(3)][parts.at(1)];
      } else if (Holds(line, "Function properties") && !Holds(line, "Kernel")) {
        kernel = &unnamed;
      }
      std::sscanf(line.c_str(), " %d bytes stack frame, %d bytes spill stores",
                  &kernel->stack, &kernel->spill_stores);
      std::sscanf(line.c_str(), "ptxas info : Used %d", &kernel->registers);
      kernel->static_shared_memory |= Holds(line, "bytes smem");
    }
  }
  return reports;
}

int MostThreadsOf(const std::string& kernel) {
  if (Holds(kernel, "CrossEntropy")) return 1024;
  if (Holds(kernel, "Norm")) return 512;
  if (HasWarpgroupRoles(kernel)) return 384;
  // Two blocks of 128, so that one computes while the other waits for tiles.
  return 256;
}

TEST(Ptxas, NoHotKernelSpillsAndEveryKernelFitsItsBlock) {
  const auto reports = Reports();
  ASSERT_EQ(reports.size(), Architectures().size() + 1);
  EXPECT_EQ(reports.at("90a").size(), 50);
  for (const std::string& architecture : Architectures())
    EXPECT_GT(reports.at(architecture).size(), 100);
  for (const auto& [architecture, kernels] : reports) {
    for (const auto& [kernel, used] : kernels) {
      SCOPED_TRACE(fmt::format("{} on sm_{}", kernel, architecture));
      EXPECT_GT(used.registers, 0);
      EXPECT_LE(used.registers * MostThreadsOf(kernel), 65536);
      // All of it is dynamic, which the emulator holds to each GPU's limit.
      EXPECT_FALSE(used.static_shared_memory);
      if (IsOneByOne(kernel)) continue;
      EXPECT_EQ(used.spill_stores, 0);
      EXPECT_EQ(used.stack, 0);
    }
  }
}

TEST(Ptxas, KeepsEveryWgmmaAsynchronousAndHonoursTheRegisterLimits) {
  for (const std::string& object : Objects()) {
    const std::string report = Contents(object + ".txt");
    for (const char* complaint :
         {"serialized", "Performance Loss", "ignored", "injected"})
      EXPECT_FALSE(Holds(report, complaint)) << report;
  }
  // With any other number, setmaxnreg would wait for ever or fault.
  const auto reports = Reports();
  for (const auto& [kernel, used] : reports.at("90a")) {
    if (HasWarpgroupRoles(kernel)) {
      EXPECT_EQ(used.registers, 168) << kernel;
    }
  }
}

// By mangled name.
std::map<std::string, std::string> Disassemble(
    const std::string& architecture) {
  const TempFolder folder;
  const UniqueFd out =
      ValueOf(OpenFile(folder.Path("sass"), O_WRONLY | O_CREAT));
  for (const std::string& object : Objects()) {
    if (!Holds(Contents(object + ".txt"), "'sm_" + architecture + "'"))
      continue;
    const auto process = ValueOf(Subprocess::Start(
        {.arguments = {LOCKSTEP_CUOBJDUMP, "-sass", "-arch",
                       "sm_" + architecture, object},
         .descriptors = {{STDOUT_FILENO, out.get()}},
         .environment = {{"PATH", ParentFolder(LOCKSTEP_CUOBJDUMP)}}}));
    EXPECT_EQ(process->Wait().code, 0);
  }
  std::map<std::string, std::string> kernels;
  for (const std::string& part :
       Words(absl::StrSplit(Contents(folder.Path("sass")), "Function : "))) {
    if (part.starts_with("_Z")) kernels[part.substr(0, part.find('\n'))] = part;
  }
  return kernels;
}

// Ampere's, Hopper's and Blackwell's instruction sets.
using Disassembly = testing::TestWithParam<std::string>;
INSTANTIATE_TEST_SUITE_P(Sm, Disassembly, testing::Values("80", "90", "100"),
                         [](const auto& test) { return test.param; });

TEST_P(Disassembly, AttentionUsesTensorCoresAndTheRestWideAccesses) {
  if (!PathExists(LOCKSTEP_CUOBJDUMP)) GTEST_SKIP() << "cuobjdump is missing";
  if (std::ranges::count(Architectures(), GetParam()) == 0)
    GTEST_SKIP() << "this build leaves that architecture out";
  const Words on_mma = {"HMMA.16816.F32", "LDSM.16.M88.4", "LDSM.16.MT88.4",
                        "LDGSTS.E.BYPASS.128", "STG.E.128"};
  const std::map<std::string, Words> wanted = {
      {"Flash", on_mma},
      {"MmaGrouped", {"HMMA.16816.F32", "LDSM.16.M", "LDGSTS.E.BYPASS.128"}},
      {"MmaLora", {"HMMA.16816.F32", "LDG.E.128"}},
      {"ChunkMatrices", {"HMMA.16816.F32.BF16", "LDGSTS.E.BYPASS.128"}},
      {"ChunkForward", {"HMMA.16816.F32.BF16", "STG.E.128"}},
      {"ChunkBackward", {"HMMA.16816.F32.BF16", "STG.E.128"}},
      {"ChunkGradients", {"HMMA.16816.F32.BF16", "LDGSTS.E.BYPASS.128"}},
      {"ConvolutionKernel", {"LDG.E.128", "STG.E.128"}},
      {"ConvolutionInputGradient", {"LDG.E.128", "STG.E.128"}},
      {"GateForwardKernel", {"LDG.E.128", "STG.E.128"}},
      {"GateBackwardKernel", {"LDG.E.128", "STG.E.128"}},
      {"Activation", {"LDG.E.128", "STG.E.128"}},
      {"AdamW", {"LDG.E.128", "STG.E.128"}},
      {"AddRowKernel", {"LDG.E.128", "STG.E.128"}},
      {"ApplySinks", {"LDG.E.128", "STG.E.128"}},
      {"Balance", {"LDG.E.128", "STG.E.128"}},
      {"CombineExperts", {"LDG.E.128", "STG.E.128"}},
      {"ConvertKernelIf", {"LDG.E.128"}},
      {"CopyStack", {"LDG.E.128", "STG.E.128"}},
      {"CrossEntropy", {"LDG.E.128", "STG.E.128"}},
      {"DequantizeStack", {"STG.E.128"}},
      {"EmbeddingBackwardKernelIf", {"LDG.E.128", "STG.E.128"}},
      {"EmbeddingForward", {"STG.E.128"}},
      {"NormBackward", {"LDG.E.128", "STG.E.128", "SHFL"}},
      {"NormForwardKernelI13__nv_bfloat16f",
       {"LDG.E.128", "STG.E.128", "SHFL"}},
      {"GatherRows", {"LDG.E.128", "STG.E.128"}},
      {"PlacePicks", {"VOTE", "POPC"}},
      {"Rope", {"LDG.E.128", "STG.E.128"}},
      {"RouteTokens", {"LDG.E.128", "SHFL"}},
      {"SinkGradient", {"LDG.E.128"}},
      {"SumKernel", {"LDG.E.128"}},
      {"SumRows", {"LDG.E.128"}},
      {"TallyRouting", {"LDG.E.128", "STG.E.128"}},
      {"WideForwardKernel", on_mma},
      {"WideKeyGradientKernel", on_mma},
      {"WideQueryGradientKernel", on_mma}};
  std::map<std::string, int> instances;
  for (const auto& [kernel, code] : Disassemble(GetParam())) {
    EXPECT_FALSE(Holds(code, " ATOM") || Holds(code, " RED.") ||
                 Holds(code, " REDG"))
        << kernel << " has an atomic";
    for (const auto& [family, instructions] : wanted) {
      if (!Holds(kernel, family) || IsOneByOne(kernel)) continue;
      ++instances[family];
      for (const std::string& instruction : instructions)
        EXPECT_TRUE(Holds(code, instruction))
            << kernel << " lacks " << instruction;
    }
  }
  EXPECT_EQ(instances.size(), wanted.size());
  EXPECT_EQ(instances["Flash"], 18 + 4);  // Wide kernels share its arguments.
  EXPECT_EQ(instances["MmaGrouped"], 12);
}

// The emulator has neither caches nor proxies, so it would not miss these.
void ExpectFencesRoundItsTurn(const std::string& kernel,
                              const std::string& code) {
  size_t at = 0;
  for (const char* next :
       {"FENCE.VIEW.ASYNC.S", ".tnspA.tnspB", "FENCE.VIEW.ASYNC.S",
        "LDG.E.STRONG.GPU", "FENCE.VIEW.ASYNC.G", "UBLKRED.G.S.ADD.F32",
        "DEPBAR.LE SB", "FENCE.VIEW.ASYNC.G", "MEMBAR.ALL.GPU",
        "STG.E.STRONG.GPU"}) {
    at = code.find(next, at);
    ASSERT_NE(at, std::string::npos) << kernel << " lacks " << next;
  }
}

TEST(HopperDisassembly, UsesWgmmaAndTmaAndOverlapsItsExponentials) {
  if (!PathExists(LOCKSTEP_CUOBJDUMP)) GTEST_SKIP() << "cuobjdump is missing";
  int instances = 0;
  for (const auto& [kernel, code] : Disassemble("90a")) {
    // Only the counter of pieces, which is no part of any result.
    const std::string others =
        absl::StrReplaceAll(code, {{" ATOMG.E.ADD.STRONG.GPU ", ""}});
    EXPECT_FALSE(Holds(others, " ATOM") || Holds(others, " RED")) << kernel;
    if (!IsHopperAttention(kernel)) continue;
    ++instances;
    for (const char* instruction :
         {"HGMMA.64x", "UTMALDG.3D", "USETMAXREG", "STG.E.128"})
      EXPECT_TRUE(Holds(code, instruction))
          << kernel << " lacks " << instruction;
    if (Holds(kernel, "HopperFusedGradientKernel"))
      ExpectFencesRoundItsTurn(kernel, code);
    // From the wait that leaves one matmul running to the wait for that one.
    const size_t begin = code.find("DEPBAR.LE gsb0, 0x1");
    ASSERT_NE(begin, std::string::npos) << kernel;
    const Words pieces = absl::StrSplit(
        code.substr(begin, code.find("DEPBAR.LE gsb0, 0x0", begin) - begin),
        "MUFU.EX2");
    EXPECT_GE(pieces.size(), 16) << kernel;
  }
  EXPECT_EQ(instances, 22);
}

TEST(HopperDisassembly, TheMatMulUsesWgmmaTmaAndWideAccesses) {
  if (!PathExists(LOCKSTEP_CUOBJDUMP)) GTEST_SKIP() << "cuobjdump is missing";
  int instances = 0;
  for (const auto& [kernel, code] : Disassemble("90a")) {
    if (!Holds(kernel, "HopperMatMul")) continue;
    ++instances;
    const bool in_fp8 = Holds(kernel, "fp8");
    const bool only_stores =
        Holds(kernel, "Lb1E") || Holds(kernel, "StoreEpilogue");
    for (const char* instruction :
         {in_fp8 ? "QGMMA.64x128x32" : "HGMMA.64x128x16", "UTMALDG.3D",
          "USETMAXREG", only_stores ? "STG.E.128" : "LDG.E.128"})
      EXPECT_TRUE(Holds(code, instruction))
          << kernel << " lacks " << instruction;
    EXPECT_FALSE(Holds(code, " ATOM")) << kernel;
  }
  EXPECT_EQ(instances, 18);
}

// With each of an attention kernel's waits in turn leaving one batch too many.
void ExpectEveryLateWaitIsCaught(const std::string& kernel, std::string code) {
  const std::string wait = "WARPGROUP.DEPBAR.LE gsb0, 0x";
  int waits = 0;
  for (size_t at = code.find(wait); at != std::string::npos;
       at = code.find(wait, at + 1), ++waits) {
    char& left_running = code[at + wait.size()];
    ++left_running;
    EXPECT_THAT(CheckWgmmaRegisters(code).faults,
                testing::Not(testing::IsEmpty()))
        << "wait " << waits << " of " << kernel;
    --left_running;
  }
  EXPECT_GE(waits, 3) << kernel;
}

TEST(HopperDisassembly, LeavesEachWgmmaItsRegistersUntilItsWait) {
  if (!PathExists(LOCKSTEP_CUOBJDUMP)) GTEST_SKIP() << "cuobjdump is missing";
  int planted = 0;
  for (const auto& [kernel, code] : Disassemble("90a")) {
    const WgmmaFindings findings = CheckWgmmaRegisters(code);
    EXPECT_THAT(findings.faults, testing::IsEmpty()) << kernel;
    EXPECT_EQ(findings.matmuls + 1, Words(absl::StrSplit(code, "GMMA.")).size())
        << kernel;
    if (!IsHopperAttention(kernel) || !Holds(kernel, "bfloat16Li128E"))
      continue;
    ExpectEveryLateWaitIsCaught(kernel, code);
    ++planted;
  }
  EXPECT_GE(planted, 3);
}

}  // namespace
}  // namespace lockstep
