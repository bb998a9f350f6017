#include "sharing/socket_folder.hpp"

#include <dirent.h>
#include <fcntl.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/un.h>
#include <unistd.h>

#include <cstdio>
#include <memory>
#include <system_error>

#include "kvferry/detail/fail.hpp"

namespace kvferry::detail::bufferpool {
namespace {

constexpr std::string_view kSocketPrefix = "kvferry-";
constexpr std::string_view kSocketSuffix = ".sock";

/// A peer gives the token, which must not lead out of the folder.
bool isToken(std::string_view text) {
  return text.size() == 32 && text.find_first_not_of("0123456789abcdef") == std::string_view::npos;
}

std::string socketName(std::string_view token) { return fmt::format("{}{}{}", kSocketPrefix, token, kSocketSuffix); }

bool isSocketName(std::string_view name) {
  if (!name.starts_with(kSocketPrefix) || !name.ends_with(kSocketSuffix)) return false;
  return isToken(name.substr(kSocketPrefix.size(), name.size() - kSocketPrefix.size() - kSocketSuffix.size()));
}

FileDescriptor newUnixSocket() {
  FileDescriptor socket(::socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC | SOCK_NONBLOCK, 0));
  if (!socket) failSystem("cannot create a Unix socket");
  return socket;
}

/// An address has room for 107 characters, so a longer one goes through the folder's descriptor.
sockaddr_un addressIn(std::string const& path, int folder, std::string const& name) {
  sockaddr_un address{.sun_family = AF_UNIX};
  auto text = path + '/' + name;
  if (text.size() >= sizeof address.sun_path) text = fmt::format("/proc/self/fd/{}/{}", folder, name);
  text.copy(address.sun_path, sizeof address.sun_path - 1);
  return address;
}

}  // namespace

SocketFolder::SocketFolder(std::string path)
    : path_(std::move(path)), folder_(::open(path_.c_str(), O_PATH | O_DIRECTORY | O_CLOEXEC)) {
  if (folder_) return;
  auto const cause = std::generic_category().message(errno);
  fail(ErrorCode::InvalidArgument, "cannot open the socket folder {}: {}", printable(path_), cause);
}

FileDescriptor SocketFolder::listen(std::string const& token) const {
  auto socket = newUnixSocket();
  // The file takes this mode. Each connection's user is checked as well, so a sandbox that lacks it is no obstacle.
  ::fchmod(socket.get(), S_IRUSR | S_IWUSR);
  // Until it listens it would pass for a stale one, so it gets its name last.
  auto const draft = fmt::format("{}{}.new", kSocketPrefix, token);
  auto const address = addressIn(path_, fd(), draft);
  if (::bind(socket.get(), reinterpret_cast<sockaddr const*>(&address), sizeof address) != 0 ||
      ::listen(socket.get(), SOMAXCONN) != 0 || ::renameat(fd(), draft.c_str(), fd(), socketName(token).c_str()) != 0) {
    auto const cause = std::generic_category().message(errno);
    ::unlinkat(fd(), draft.c_str(), 0);
    fail(ErrorCode::InvalidArgument, "user {} cannot make a socket in the socket folder {}: {}", ::geteuid(),
         printable(path_), cause);
  }
  return socket;
}

void SocketFolder::remove(std::string const& token) const noexcept { ::unlinkat(fd(), socketName(token).c_str(), 0); }

void SocketFolder::removeStale() const {
  auto const close = [](DIR* opened) { ::closedir(opened); };
  std::unique_ptr<DIR, decltype(close)> const entries(::opendir(path_.c_str()));
  if (!entries) return;
  while (auto const* const entry = ::readdir(entries.get())) {
    struct stat status{};
    if (isSocketName(entry->d_name) && ::fstatat(fd(), entry->d_name, &status, AT_SYMLINK_NOFOLLOW) == 0 &&
        S_ISSOCK(status.st_mode) && status.st_uid == ::geteuid() &&
        tryToConnect(newUnixSocket(), entry->d_name) == ECONNREFUSED) {
      ::unlinkat(fd(), entry->d_name, 0);
    }
  }
}

int SocketFolder::tryToConnect(FileDescriptor const& socket, std::string const& name) const {
  auto const address = addressIn(path_, fd(), name);
  return ::connect(socket.get(), reinterpret_cast<sockaddr const*>(&address), sizeof address) == 0 ? 0 : errno;
}

FileDescriptor SocketFolder::connect(std::string const& token) const {
  auto socket = newUnixSocket();
  int const error = isToken(token) ? tryToConnect(socket, socketName(token)) : ENOENT;
  if (error == ENOENT || error == ECONNREFUSED) {
    fail(ErrorCode::Unsupported, "the peer does not listen in the socket folder {}", printable(path_));
  }
  if (error == EACCES || (error == 0 && !isThisUsers(socket))) {
    fail(ErrorCode::Unsupported, "the peer's socket in {} belongs to another user", printable(path_));
  }
  if (error != 0) failSystem("cannot connect to the peer in the socket folder " + printable(path_), error);
  return socket;
}

}  // namespace kvferry::detail::bufferpool
