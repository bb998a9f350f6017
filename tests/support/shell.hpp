#pragma once

#include <fmt/core.h>
#include <gtest/gtest.h>
#include <sys/wait.h>

#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <sstream>
#include <string>
#include <string_view>

#include "kvferry/detail/system.hpp"

namespace kvferry::test {

/// A file that is removed with this object.
class ScratchFile {
 public:
  explicit ScratchFile(std::string_view contents = {}) { std::ofstream(path_, std::ios::binary) << contents; }
  ScratchFile(ScratchFile const&) = delete;
  ScratchFile& operator=(ScratchFile const&) = delete;
  ~ScratchFile() { std::remove(path_.c_str()); }

  std::string const& path() const { return path_; }

  std::string read() const {
    std::ostringstream contents;
    contents << std::ifstream(path_, std::ios::binary).rdbuf();
    return contents.str();
  }

 private:
  std::string path_ = testing::TempDir() + "kvferry-" + detail::randomId();
};

struct Finished {
  int exitCode = 0;
  std::string output;
  std::string errors;
};

/// Runs a shell script for at most two minutes. $KV is the kvferry program that lies beside this one.
inline Finished runShell(std::string const& script) {
  auto const program = std::filesystem::read_symlink("/proc/self/exe").replace_filename("kvferry").string();
  ScratchFile const file(script);
  ScratchFile const output;
  ScratchFile const errors;
  int const status = std::system(fmt::format("KV='{}' timeout -k 5 120 sh '{}' </dev/null >'{}' 2>'{}'", program,
                                             file.path(), output.path(), errors.path())
                                     .c_str());
  return {WIFEXITED(status) ? WEXITSTATUS(status) : -1, output.read(), errors.read()};
}

inline std::size_t countOf(std::string_view text, std::string_view phrase) {
  std::size_t count = 0;
  for (auto at = text.find(phrase); at != std::string_view::npos; at = text.find(phrase, at + 1)) ++count;
  return count;
}

}  // namespace kvferry::test
