#pragma once

#include <gtest/gtest.h>

#include <filesystem>
#include <nlohmann/json_fwd.hpp>
#include <optional>
#include <string>
#include <string_view>

#include "support/child.hpp"
#include "support/files.hpp"

/// Programs, run as a user would run them. They read no input, and see no KVFERRY_* variable but those given.
namespace kvferry::test {

/// The folder of this test program, which has `kvferry` too.
std::filesystem::path programFolder();

/// A program that is running. If the test fails, its log is printed.
class Process {
 public:
  explicit Process(Words const& command, Words const& variables = {});
  ~Process();

  pid_t pid() const { return child_->pid(); }
  void signal(int number) const { child_->signal(number); }

  /// From stdout, without its line break. Throws if the output ends first, or after a minute.
  std::string readLine();

  /// The exit code, or 128 plus a signal. Throws after `limit`.
  int wait(Duration limit = std::chrono::minutes(1));

  /// Its stderr so far.
  std::string log() const { return log_.read(); }

 private:
  ScratchFile log_;
  detail::FileDescriptor output_;
  std::optional<Child> child_;
};

/// A program that has run to its end.
struct Finished {
  explicit Finished(Words const& command, Words const& variables = {}, Duration limit = std::chrono::minutes(1));

  nlohmann::json parsed() const;

  int exitCode = 0;
  std::string out;
  std::string err;
};

/// Runs a shell script for at most two minutes. $KV is the kvferry program.
Finished runShell(std::string const& script);

testing::AssertionResult mentions(std::string const& text, std::string_view phrase);
std::size_t countOf(std::string_view text, std::string_view phrase);

}  // namespace kvferry::test
