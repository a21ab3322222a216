#include <fcntl.h>

#include <cstdio>
#include <filesystem>
#include <thread>

#include "base/allowed_paths.h"
#include "base/durable_file.h"
#include "base/file_lock.h"
#include "base/stopwatch.h"
#include "tests/support/files.h"
#include "tests/support/status_matchers.h"

namespace lockstep {
namespace {

TEST(ConfinedFiles, ChangeNothingOutsideWhileAFolderIsSwappedWithALink) {
  const TempFolder folder;
  folder.Write("outside/kept", "theirs");
  folder.Write("allowed/work/kept", "ours");
  const std::string work = folder.Path("allowed/work");
  const std::string link = folder.Path("allowed/link");
  std::filesystem::create_symlink("../outside", link);
  const auto swap = [&] {
    return renameat2(AT_FDCWD, work.c_str(), AT_FDCWD, link.c_str(),
                     RENAME_EXCHANGE);
  };
  if (swap() != 0) GTEST_SKIP() << "This file system cannot swap two names.";
  int written = 0;
  int refused = 0;
  {
    const std::jthread swapper([&](const std::stop_token& stop) {
      while (!stop.stop_requested()) {
        swap();
        std::this_thread::sleep_for(std::chrono::microseconds(20));
      }
    });
    const ScopedFileConfinement confinement{
        AllowedPaths({folder.Path("allowed")})};
    for (const Stopwatch time;
         time.Seconds() < 0.5 || std::min(written, refused) == 0;) {
      ++(OpenFile(work + "/file", O_WRONLY | O_CREAT).ok() ? written : refused);
      CreateFolder(work + "/folder").IgnoreError();
      CreateFolders(work + "/deep/er").IgnoreError();
      RemoveRecursively(work + "/kept").IgnoreError();
      RenameDurably(work + "/kept", work + "/moved").IgnoreError();
      ReplaceSymlink(work + "/model", "folder").IgnoreError();
    }
  }
  EXPECT_THAT(ValueOf(ListFolder(folder.Path("outside"))),
              testing::ElementsAre("kept"));
}

TEST(ConfinedFiles, FollowLinksWithinTheirFoldersAndCreateThoseFolders) {
  const TempFolder folder;
  folder.Write("outside/kept", "");
  const std::string allowed = folder.Path("users/mine");
  {
    const ScopedFileConfinement confinement{AllowedPaths({allowed})};
    ASSERT_OK(CreateFolders(allowed + "/real"));
    ASSERT_OK(ReplaceSymlink(allowed + "/alias", "real"));
    ASSERT_OK(WriteFileDurably(allowed + "/alias/file", "text"));
    EXPECT_EQ(Contents(allowed + "/real/file"), "text");
    ASSERT_OK(ReplaceSymlink(allowed + "/real/out", folder.Path("outside")));
    EXPECT_TRUE(
        FailsWith(CreateFolders(allowed + "/real/out/new"), {"leads outside"}));
    ASSERT_OK(RemoveRecursively(allowed + "/real"));
    ASSERT_OK(RemoveRecursively(allowed + "/real/is/gone"));
    EXPECT_THAT(ValueOf(ListFolder(allowed)), testing::ElementsAre("alias"));
  }
  EXPECT_TRUE(PathExists(folder.Path("outside/kept")));
}

TEST(HeldFile, IsRemovedOnlyOnceItsLastHolderLetsGo) {
  const TempFolder folder;
  const std::string path = folder.Write("file", "");
  std::vector<UniqueFd> holds;
  holds.push_back(ValueOf(HoldFile(path)));
  holds.push_back(ValueOf(HoldFile(path)));
  for (; !holds.empty(); holds.pop_back())
    EXPECT_FALSE(ValueOf(RemoveFileUnlessHeld(path)));
  EXPECT_TRUE(ValueOf(RemoveFileUnlessHeld(path)));
  EXPECT_TRUE(absl::IsNotFound(HoldFile(path).status()));
}

}  // namespace
}  // namespace lockstep
