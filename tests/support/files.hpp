#pragma once

#include <gtest/gtest.h>

#include <cstdio>
#include <filesystem>
#include <fstream>
#include <sstream>
#include <string>
#include <string_view>

#include "kvferry/detail/system.hpp"

namespace kvferry::test {

inline std::string readFile(std::string const& path) {
  std::ostringstream contents;
  contents << std::ifstream(path).rdbuf();
  return contents.str();
}

/// A file that is removed with this object.
class ScratchFile {
 public:
  explicit ScratchFile(std::string_view contents = {}) { std::ofstream(path_) << contents; }
  ScratchFile(ScratchFile const&) = delete;
  ScratchFile& operator=(ScratchFile const&) = delete;
  ~ScratchFile() { std::remove(path_.c_str()); }

  std::string const& path() const { return path_; }
  std::string read() const { return readFile(path_); }

 private:
  std::string path_ = testing::TempDir() + "kvferry-" + detail::randomId();
};

/// A folder that is removed with this object.
class ScratchFolder {
 public:
  ScratchFolder() { std::filesystem::create_directory(path_); }
  ScratchFolder(ScratchFolder const&) = delete;
  ScratchFolder& operator=(ScratchFolder const&) = delete;
  ~ScratchFolder() { std::filesystem::remove_all(path_); }

  std::string const& path() const { return path_; }

  /// `file` starts with a slash.
  void write(std::string const& file, std::string_view contents) const {
    std::filesystem::create_directories(std::filesystem::path(path_ + file).parent_path());
    std::ofstream(path_ + file) << contents;
  }

 private:
  std::string path_ = testing::TempDir() + "kvferry-" + detail::randomId();
};

}  // namespace kvferry::test
