// tests/buckets/test_buckets.py tests the S3 store, against a real server.
#include "store/blob_store.h"

#include <atomic>
#include <thread>

#include "base/allowed_paths.h"
#include "base/buckets.h"
#include "base/random.h"
#include "tests/support/files.h"
#include "tests/support/status_matchers.h"

namespace lockstep {
namespace {

std::vector<std::string> BlobKeys(BlobStore& store, const std::string& folder) {
  std::vector<std::string> keys;
  for (const BlobInfo& blob : ValueOf(store.List(folder)))
    keys.push_back(blob.key);
  return keys;
}

TEST(FolderStore, ABlobAppearsOnlyOnCommit) {
  const TempFolder folder;
  const auto store = ValueOf(BlobStore::Open(folder.Path("new")));
  ASSERT_OK(store->Write("a b/kept", "old"));
  auto writer = ValueOf(store->Create("a b/kept"));
  ASSERT_OK(writer->Append("newer"));
  ASSERT_OK(ValueOf(store->Create("a b/dropped"))->Append("lost"));
  EXPECT_EQ(BlobKeys(*store, ""), std::vector<std::string>{"a b/kept"});
  const BlobInfo old = *ValueOf(store->Stat("a b/kept"));
  ASSERT_OK(writer->Commit());
  EXPECT_EQ(Contents(folder.Path("new/a b/kept")), "newer");
  EXPECT_EQ(ValueOf(ListFolder(folder.Path("new/a b"))).size(), 1);
  EXPECT_TRUE(absl::IsAborted(store->Read(
      old, {0, 3}, [](std::string_view) { return absl::OkStatus(); })));
  EXPECT_TRUE(FailsWith(store->ReadAll("a b/kept", 4), {"limit"}));
  EXPECT_FALSE(ValueOf(store->Stat("a b")));
  ASSERT_OK(store->RemoveFolder("a b"));
  EXPECT_TRUE(absl::IsNotFound(store->ReadAll("a b/kept", 9).status()));
}

TEST(FolderStore, OneOfSeveralConditionalWritersWins) {
  const TempFolder folder;
  const auto store = ValueOf(BlobStore::Open(folder.path()));
  std::string version;
  for (int round = 0; round < 3; ++round) {
    std::atomic<int> winners = 0;
    std::vector<std::jthread> writers(4);
    for (std::jthread& writer : writers) {
      writer = std::jthread(
          [&] { winners += store->WriteIf("a/b", "x", version).ok(); });
    }
    writers.clear();
    EXPECT_EQ(winners, 1);
    version = ValueOf(store->Stat("a/b"))->version;
  }
}

TEST(FolderStore, NoKeyLeadsOut) {
  const TempFolder folder;
  const auto store = ValueOf(BlobStore::Open(folder.Path("root")));
  for (const char* key : {"", "../x", "a/../../x", "a//b", "a/", "./a"})
    EXPECT_TRUE(absl::IsInvalidArgument(store->Write(key, ""))) << key;
  EXPECT_TRUE(absl::IsInvalidArgument(store->Write(folder.Path("x"), "")));
}

TEST(BucketPaths, AreAllowedOnlyIfTheyEndUpUnderThePrefix) {
  const AllowedPaths allowed({"s3://b/a/"});
  const std::vector<std::string> parts = {"a", "ab", "..", ".", ""};
  Random random(1);
  for (int i = 0; i < 500; ++i) {
    std::string path = "s3://b";
    std::vector<std::string> names;
    for (int depth = 0; depth < 4; ++depth) {
      const std::string& part = parts[random.Bits() % parts.size()];
      path += "/" + part;
      if (part.starts_with('a')) names.push_back(part);
      if (part == ".." && !names.empty()) names.pop_back();
    }
    EXPECT_EQ(allowed.Check(path).ok(), !names.empty() && names[0] == "a")
        << path;
  }
  EXPECT_FALSE(allowed.Check("s3://bb/a").ok());
  EXPECT_FALSE(AllowedPaths({"/"}).Check("s3://b/a").ok());
  EXPECT_EQ(ParentFolder("s3://b/a/"), "s3://b");
  EXPECT_EQ(ParentFolder("s3://b"), "s3://b");
}

}  // namespace
}  // namespace lockstep
