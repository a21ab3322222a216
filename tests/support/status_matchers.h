// Assertions on absl::Status and absl::StatusOr.
#pragma once

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <initializer_list>
#include <string>

#include "base/logging.h"
#include "base/status.h"

namespace lockstep {

inline absl::Status StatusOf(const absl::Status& status) { return status; }
template <typename T>
absl::Status StatusOf(const absl::StatusOr<T>& result) {
  return result.status();
}

#define EXPECT_OK(result) \
  EXPECT_EQ(::lockstep::StatusOf(result), absl::OkStatus())
#define ASSERT_OK(result) \
  ASSERT_EQ(::lockstep::StatusOf(result), absl::OkStatus())

// For set-up that the test cannot go on without.
template <typename T>
T ValueOf(absl::StatusOr<T> result) {
  if (!result.ok()) Crash(result.status().ToString());
  return *std::move(result);
}

inline ::testing::AssertionResult Mentions(
    const std::string& text, std::initializer_list<std::string> parts) {
  for (const std::string& part : parts) {
    if (text.find(part) == std::string::npos) {
      return ::testing::AssertionFailure()
             << "\"" << part << "\" is not in: " << text;
    }
  }
  return ::testing::AssertionSuccess();
}

// EXPECT_TRUE(FailsWith(Load(path), {"model.bin", "truncated"}));
template <typename Result>
::testing::AssertionResult FailsWith(const Result& result,
                                     std::initializer_list<std::string> parts) {
  if (result.ok()) return ::testing::AssertionFailure() << "it succeeded";
  return Mentions(MessageOf(StatusOf(result)), parts);
}

}  // namespace lockstep
