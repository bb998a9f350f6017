#pragma once

#include <string>
#include <string_view>

#include "kvferry/detail/system.hpp"

namespace kvferry::detail::bufferpool {

/// A memfd whose size is sealed, so that a process that maps it cannot be made to fault.
struct MemoryFile {
  FileDescriptor fd;
  std::string token;  ///< Random, and part of the file's name: a reused pid or descriptor cannot be mistaken for it.
  Bytes size = 0;

  static MemoryFile zeroed(Bytes size);

  /// Its bytes are sealed too.
  static MemoryFile holding(std::string_view text);

  /// Opens descriptor `fd` of process `pid`, only if it is this user's memory file with that token. Throws Unsupported.
  static MemoryFile openFrom(int pid, int fd, std::string const& token, bool writable);

  /// The same for a descriptor that process `pid` has handed over.
  static MemoryFile openGiven(int pid, FileDescriptor const& handle, std::string const& token, bool writable);
};

}  // namespace kvferry::detail::bufferpool
