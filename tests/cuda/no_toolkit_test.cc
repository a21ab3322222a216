#include <gtest/gtest.h>

TEST(Cuda, EveryTestOfTheBackEnd) {
  GTEST_SKIP() << "this build has no CUDA: see scripts/install-cuda.sh";
}
