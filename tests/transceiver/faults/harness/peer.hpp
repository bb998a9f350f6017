#pragma once

#include <gtest/gtest.h>

#include <functional>
#include <ostream>

#include "kvferry/ticket.hpp"
#include "support/reserved_port.hpp"
#include "transceiver/faults/harness/process.hpp"

namespace kvferry::test {

/// A node in another process, which checks every byte that it receives and overwrites a transfer's blocks the moment
/// that it ends. Whatever takes longer than kWatchdog throws, and so ends the test.
class Peer {
 public:
  /// Does not wait, so that several can start at once.
  explicit Peer(Setup const& setup, std::vector<std::string> environment = {});

  /// A process with no node yet.
  Peer();

  /// Fails the test unless the node closes, and its process ends, cleanly.
  ~Peer();

  template <class Request>
  typename Request::Reply ask(Request const& request) {
    awaitStart();
    process_->send(request);
    return std::get<typename Request::Reply>(process_->receive());
  }

  void start(Setup const& setup);
  std::string const& descriptor();
  std::string address() { return Descriptor::parse(descriptor()).address; }
  int pid() const { return process_->pid(); }

  void offer(std::string const& id, Begin options = {});
  void fetch(std::string const& id, std::string const& context, Begin options = {});
  void fetch(std::string const& id, Peer& context, Begin const& options = {}) {
    fetch(id, context.descriptor(), options);
  }

  Ending await(std::string const& id);
  bool isPending(std::string const& id) { return !ask(AskPhase{id}).str().empty(); }
  void awaitPhase(std::string const& id, std::initializer_list<std::string_view> phases);
  Vitals vitals() { return ask(AskVitals{}); }

  /// Waits until no block and no slot is held, and then tells whether any promise was broken.
  testing::AssertionResult isClean();

  void kill() { process_.reset(); }
  void suspend();
  void resume();

  /// A new process on the same port.
  void restart();

 private:
  void spawn(Memory memory);
  void awaitStart();

  std::vector<std::string> environment_;
  std::unique_ptr<PeerProcess> process_;
  ReservedPort port_;
  Setup setup_;
  std::string descriptor_;
  bool starting_ = false;
  bool suspended_ = false;
};

/// Throws, naming `what`, unless `condition` comes to hold.
void until(std::string const& what, std::function<bool()> const& condition);

testing::AssertionResult succeeded(Ending const& ending);
testing::AssertionResult failedWith(Ending const& ending, std::initializer_list<ErrorCode> codes,
                                    std::string_view phrase = {});

/// Whether one new request gets from one to the other.
testing::AssertionResult moves(Peer& context, Peer& generation, Tokens tokens = 200);

/// Starts a fetch that the context side has granted, and that reads nothing until Unblock. The offer streams, so it is
/// not posted, and even a direct fetch depends on the sender until its end.
void beginGranted(std::string const& id, Peer& context, Peer& generation, Begin options = {});

/// Starts a fetch, and suspends the context side while the chunks or their confirmation are on their way.
void suspendMidTransfer(std::string const& id, Peer& context, Peer& generation, Begin const& options = {});

/// Starts a fetch that has half of its layers, and waits for the rest to be computed.
void beginHalfDone(std::string const& id, Peer& context, Peer& generation);

void startLoad(Peer& context, Peer& generation, Load load);

std::ostream& operator<<(std::ostream& out, Vitals const& vitals);

/// Whether a peer comes to have no more descriptors, threads and shared mappings than it had.
testing::AssertionResult returnsTo(Peer& peer, Vitals const& earlier);

}  // namespace kvferry::test
