#pragma once

#include <gtest/gtest.h>

#include <chrono>
#include <initializer_list>
#include <string_view>
#include <thread>

#include "kvferry/error.hpp"

namespace kvferry::test {

/// Whether `error` has `code` and its message holds every one of `phrases`.
inline testing::AssertionResult isError(Error const& error, ErrorCode code,
                                        std::initializer_list<std::string_view> phrases = {}) {
  if (error.code() != code) {
    return testing::AssertionFailure() << "expected " << toString(code) << ", got " << toString(error.code()) << ": "
                                       << error.what();
  }
  for (auto const phrase : phrases) {
    if (std::string_view(error.what()).find(phrase) == std::string_view::npos) {
      return testing::AssertionFailure() << "'" << phrase << "' is not in: " << error.what();
    }
  }
  return testing::AssertionSuccess();
}

/// EXPECT_TRUE(throws(ErrorCode::InvalidArgument, {"block 7"}, [&] { ... }));
template <class Action>
testing::AssertionResult throws(ErrorCode code, std::initializer_list<std::string_view> phrases, Action&& action) {
  try {
    action();
  } catch (Error const& error) {
    return isError(error, code, phrases);
  }
  return testing::AssertionFailure() << "nothing was thrown";
}

/// Whether `condition` comes to hold. The limit only ends a failing test, so it is generous.
template <class Condition>
bool eventually(Condition&& condition, std::chrono::milliseconds limit = std::chrono::seconds(30)) {
  auto const deadline = std::chrono::steady_clock::now() + limit;
  while (!condition()) {
    if (std::chrono::steady_clock::now() > deadline) return false;
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
  return true;
}

}  // namespace kvferry::test
