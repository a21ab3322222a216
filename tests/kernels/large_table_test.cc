// The CPU's embedding ops on a table of over 2^31 values, of which they touch
// only the last row.
#include <sys/mman.h>

#include "kernels/cpu/cpu_device.h"
#include "tests/support/device_tensors.h"

namespace lockstep {
namespace {

TEST(LargeTable, ItsLastRowIsLookedUpAndGetsItsGradient) {
  // Gemma 4 E4B's per-layer embeddings.
  Tensor table = Tensor::Dense(nullptr, DType::kBF16, 262'144, 10'752);
  void* pages = mmap(nullptr, table.bytes(), PROT_READ | PROT_WRITE,
                     MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (pages == MAP_FAILED) GTEST_SKIP() << "the address space is limited";
  table.data = static_cast<std::byte*>(pages);
  const auto cpu = CreateCpuDevice({.threads = 2});
  DeviceTensors tensors(*cpu);
  const Tensor last = tensors.Fill(table.Rows({table.rows - 1, table.rows}),
                                   [](int64_t /*index*/) { return 7; });
  const Tensor ids =
      tensors.Fill(tensors.New(DType::kI32, 1, 2),
                   [&](int64_t /*index*/) { return table.rows - 1; });
  const Tensor out = tensors.New(DType::kF32, 2, table.cols);
  tensors.stream().Run(EmbeddingForward{ids, ids, table, {}, out});
  EXPECT_THAT(tensors.Read(out), testing::Each(7));
  tensors.stream().Run(EmbeddingBackward{ids, ids, out, table, {}});
  EXPECT_THAT(tensors.Read(last), testing::Each(21));
  munmap(pages, table.bytes());
}

}  // namespace
}  // namespace lockstep
