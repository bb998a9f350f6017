#pragma once

#include <sys/types.h>

#include <filesystem>
#include <string>
#include <vector>

#include "kvferry/detail/system.hpp"

namespace kvferry::test {

using Words = std::vector<std::string>;

/// The folder of this test program, which has `kvferry` too.
std::filesystem::path programFolder();

std::string readFile(std::filesystem::path const& path);

/// A file that is removed at the end of its scope.
class ScratchFile {
 public:
  explicit ScratchFile(std::string const& content = {});
  ScratchFile(ScratchFile const&) = delete;
  ScratchFile& operator=(ScratchFile const&) = delete;
  ~ScratchFile();

  std::string const& path() const { return path_; }

 private:
  std::string path_;
};

/// A child in a process group of its own, which ends with this object. It sees no KVFERRY_* variable but `variables`.
class Process {
 public:
  explicit Process(Words const& command, Words const& variables = {});
  ~Process();

  pid_t pid() const { return pid_; }
  void signal(int number) const;

  /// From stdout, without its line break. Throws if the output ends first, or after a minute.
  std::string readLine();

  /// The exit code, or 128 plus a signal. Throws after a minute.
  int wait();

  std::string log() const { return readFile(log_.path()); }

 private:
  ScratchFile log_;
  detail::FileDescriptor output_;
  pid_t pid_ = -1;
  bool ended_ = false;
};

}  // namespace kvferry::test
