#pragma once

#include <deque>
#include <functional>
#include <string>
#include <thread>
#include <vector>

#include "sharing/socket_folder.hpp"

/// Hands a list of descriptors to other processes of this user.
///
/// A client sends one byte, and gets a message with the next few descriptors. Its text is "+", or "-" and why there are
/// none. So neither side has many open at once, and the server waits for no client.
namespace kvferry::detail::bufferpool {

/// Serves on a thread of its own, which sleeps between clients.
class DescriptorServer {
 public:
  /// Opens one descriptor, anew for each client.
  using Source = std::function<FileDescriptor()>;

  /// Throws as SocketFolder::listen does.
  DescriptorServer(SocketFolder folder, std::string token, std::vector<Source> sources);
  ~DescriptorServer();

 private:
  struct Client {
    FileDescriptor socket;
    std::size_t next = 0;
  };

  void serve() const;
  void admit(std::vector<Client>& clients) const;

  /// False if the client is done with.
  bool answer(Client& client) const;

  SocketFolder const folder_;
  std::string const token_;
  std::vector<Source> const sources_;
  Doorbell const stop_;
  FileDescriptor const listener_;
  std::thread thread_;
};

class DescriptorClient {
 public:
  /// Throws as SocketFolder::connect does. `patience` is for each answer.
  DescriptorClient(SocketFolder const& folder, std::string const& token, Duration patience = std::chrono::seconds(5));

  /// The server's descriptors, in order. Throws Unsupported.
  FileDescriptor next();

 private:
  void receive();

  FileDescriptor socket_;
  Duration patience_;
  std::deque<FileDescriptor> received_;
};

}  // namespace kvferry::detail::bufferpool
