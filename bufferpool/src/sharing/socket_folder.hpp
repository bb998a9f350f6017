#pragma once

#include <string>

#include "kvferry/detail/system.hpp"

namespace kvferry::detail::bufferpool {

/// A folder with a Unix socket for each export, named after its token. Its path may be of any length.
/// The sockets keep the bounds of messages, do not block, and are closed on exec.
class SocketFolder {
 public:
  /// Throws InvalidArgument.
  explicit SocketFolder(std::string path);

  int fd() const { return folder_.get(); }

  /// A socket that only this user may connect to. Throws InvalidArgument if the folder cannot hold it.
  FileDescriptor listen(std::string const& token) const;
  void remove(std::string const& token) const noexcept;

  /// Removes this user's sockets whose processes have died.
  void removeStale() const;

  /// Throws Unsupported unless a process of this user listens there.
  FileDescriptor connect(std::string const& token) const;

 private:
  /// 0, or a value of errno.
  int tryToConnect(FileDescriptor const& socket, std::string const& name) const;

  std::string path_;
  FileDescriptor folder_;
};

}  // namespace kvferry::detail::bufferpool
