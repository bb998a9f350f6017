#pragma once

#include <gtest/gtest.h>
#include <sys/types.h>

#include <functional>
#include <list>
#include <map>
#include <thread>
#include <vector>

#include "kvferry/detail/system.hpp"
#include "kvferry/detail/transport.hpp"
#include "support/child.hpp"
#include "transport/channel/message.hpp"
#include "transport/channel/node.hpp"

namespace kvferry::test {

struct NodeOptions {
  std::vector<std::string> words;        ///< See runNode.
  std::vector<std::string> environment;  ///< "NAME=VALUE", for a node in its own process.
  bool inThisProcess = false;
};

/// A node as the test sees it. One that was not killed must exit cleanly, and write nothing to stdout.
class Peer {
 public:
  explicit Peer(NodeOptions const& options);
  ~Peer();

  pid_t pid() const { return child_.value().pid(); }
  int socket() const { return socket_.get(); }
  void stop();
  void resume();
  void kill();
  void hangUp() { socket_ = {}; }

  std::optional<Message> answer;
  std::uint64_t port = 0;  ///< For the TCP transport's connections.

 private:
  detail::FileDescriptor socket_;
  detail::FileDescriptor output_;
  std::optional<Child> child_;
  bool stopped_ = false;
  std::jthread thread_;
};

struct Done {
  Bytes bytes = 0;
  std::optional<Error> error;
  bool intact = false;  ///< The slot held the chunk's pattern, and nothing after it was touched.
};

/// One end of a channel, and what it has reported.
struct ChannelEnd {
  void send(std::uint64_t tag, Bytes bytes) const { operate(Message::Kind::Send, tag, bytes); }
  void receive(std::uint64_t tag, Bytes capacity) const { operate(Message::Kind::Receive, tag, capacity); }
  void signal(std::string bytes) const;
  void close() const;
  void destroy() const;
  void operate(Message::Kind kind, std::uint64_t tag, Bytes bytes) const;

  Peer* peer = nullptr;
  unsigned channel = 0;
  unsigned lanes = 0;  ///< Tags take turns on them.
  ChannelEnd* other = nullptr;

  /// Sees each of this end's signals on its way. Returning nothing drops it.
  std::function<std::optional<std::string>(std::string)> tamper;

  std::optional<detail::Channel::Ready> ready;
  std::optional<Error> failure;
  std::map<std::uint64_t, Done> done;
};

struct Ends {
  ChannelEnd& sender;
  ChannelEnd& receiver;
};

/// Starts nodes and carries their signals, in place of the control plane. Signals move only while it waits, and a wait
/// that does not end throws.
class Rig {
 public:
  Peer& start(NodeOptions const& options);

  Ends open(Peer& from, Peer& to, unsigned sendingLanes = kLanes, unsigned receivingLanes = kLanes);

  /// Opens a channel and waits until both ends are ready.
  Ends connect(Peer& from, Peer& to, unsigned lanes = kLanes);

  void until(std::function<bool()> const& condition);
  Done const& await(ChannelEnd const& end, std::uint64_t tag);
  Error const& awaitFailure(ChannelEnd const& end);
  void settle(Peer& peer) { ask(peer, Message::Kind::Settle); }
  bool slotsUntouched(Peer& peer) { return ask(peer, Message::Kind::Audit).fields.flag; }

  /// Whether both operations with that tag succeed, with the right bytes.
  testing::AssertionResult delivered(Ends const& ends, std::uint64_t tag, Bytes bytes);
  testing::AssertionResult transfers(Ends const& ends, std::uint64_t tag, Bytes bytes);

 private:
  Message ask(Peer& peer, Message::Kind kind);
  void record(Peer& peer, Message const& message);

  std::list<Peer> peers_;
  std::list<ChannelEnd> ends_;
};

/// A `tamper` that cuts the control connection.
inline std::optional<std::string> dropSignal(std::string const& /*bytes*/) { return std::nullopt; }

/// A `tamper` that replaces the first match of a regular expression.
std::function<std::optional<std::string>(std::string)> replacing(std::string expression, std::string replacement);

/// The entries of /proc/PID/`folder`.
std::size_t countOf(Peer const& peer, char const* folder);

}  // namespace kvferry::test
