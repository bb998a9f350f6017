#pragma once

#include <atomic>
#include <cstdint>
#include <functional>
#include <list>
#include <mutex>
#include <string>
#include <thread>

#include "kvferry/detail/system.hpp"

namespace kvferry::test {

/// A published port on loopback: it passes each connection on to another port, and may meddle with what it carries.
class Relay {
 public:
  /// As docs/protocol.md lays it out.
  struct Chunk {
    std::uint64_t tag = 0;
    std::string header;
    std::string bytes;
  };

  Relay();
  ~Relay();

  std::string address() const { return "127.0.0.1:" + std::to_string(port_); }

  /// For new connections. The old ones go silent, as if their machine were gone.
  void leadTo(std::string const& address);

  /// `hook` sees each chunk of a data connection before it goes on, one at a time.
  void onChunk(std::function<void(Chunk&)> hook);

  /// From now on, the dialler is heard only until something is sent to it.
  void allowOneRoundTrip() { oneTrip_ = true; }

  /// All that has passed since the last call.
  std::string takeCapture();

 private:
  struct Connection {
    detail::FileDescriptor near;
    detail::FileDescriptor far;
    std::uint16_t target = 0;
    bool carriesChunks = false;
    std::jthread up;
  };

  void acceptAll();
  void passUp(Connection& connection);
  void passDown(Connection& connection);
  void write(Connection const& connection, int socket, std::string const& bytes);

  detail::FileDescriptor listener_;
  std::uint16_t port_ = 0;
  std::atomic<std::uint16_t> target_ = 0;
  std::atomic<bool> oneTrip_ = false;
  std::atomic<bool> answered_ = false;
  std::mutex hookMutex_;
  std::function<void(Chunk&)> hook_;
  std::mutex captureMutex_;
  std::string capture_;
  std::list<Connection> connections_;
  std::thread acceptor_;
};

}  // namespace kvferry::test
