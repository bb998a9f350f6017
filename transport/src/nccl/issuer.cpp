#include "nccl/issuer.hpp"

#include <algorithm>
#include <future>
#include <thread>

#include "kvferry/detail/log.hpp"

namespace kvferry::detail::transport::nccl {
namespace {

using namespace std::chrono_literals;

/// How often an idle communicator is asked for errors.
constexpr Duration kIdlePoll = 500ms;

/// To NCCL a peer's death can look like a refusal by the system, as when its shared memory is gone. The control
/// connection gets this long to end the channel with the real cause.
constexpr Duration kPeerLossGrace = 500ms;

class Issuer {
 public:
  explicit Issuer(NcclSession& session) : session_(session) {}

  void run(Library& library) {
    try {
      if (connect(library)) serve();
    } catch (Error const& error) {
      if (error.code() == ErrorCode::System) {
        // No outcome names this cause if the channel ends during the wait.
        log(LogLevel::Warning, "an NCCL channel met a system error: {}", error.what());
        session_.pause(kPeerLossGrace, /*forWork=*/false);
      }
      session_.fail(error);
    } catch (std::exception const& error) {
      session_.fail(Error(ErrorCode::Internal, error.what()));
    }
    if (communicator_) abort();
  }

 private:
  bool connect(Library& library) {
    auto uniqueId = session_.awaitPeer();
    if (!uniqueId) return false;
    if (session_.end() == Channel::End::Receiving) {
      uniqueId = library.newUniqueId();
      session_.welcome(*uniqueId);
    }
    communicator_ = library.join(*uniqueId, session_.end());
    if (!await([&] { return communicator_->settled(); })) return false;

    // NCCL makes its links on first use.
    communicator_->begin(library.scratch().data, library.scratch().capacity);
    reported_ = 1;
    if (!await([&] { return communicator_->settled() && communicator_->finished() == 1; })) return false;
    session_.warmedUp();
    return true;
  }

  template <class Condition>
  bool await(Condition const& condition) {
    while (!session_.ended() && !condition()) session_.pause(1ms, /*forWork=*/false);
    return !session_.ended();
  }

  /// Every ordered chunk goes on the stream at once, so that the GPU never waits for this thread between two.
  void serve() {
    TimePoint lastChange = Clock::now();
    while (!session_.ended()) {
      // Errors are asked for after the count, so that no transfer that ended in one is taken for a success.
      std::uint64_t const finished = communicator_->finished();
      bool const settled = communicator_->settled();
      bool const reportedAny = report(finished);
      auto const next = settled ? session_.takeNext() : std::nullopt;
      if (next) communicator_->begin(next->buffer.data, next->bytes);

      if (reportedAny || next) {
        lastChange = Clock::now();
      } else if (session_.issued() == 0) {
        session_.pause(kIdlePoll, settled);
      } else {
        session_.pause(std::clamp<Duration>((Clock::now() - lastChange) / 16, 10us, 2ms), settled);
      }
    }
  }

  bool report(std::uint64_t finished) {
    bool const any = reported_ < finished;
    for (; reported_ < finished; ++reported_) session_.onKernelEnded();
    return any;
  }

  /// An abort ends its kernels at once, but then frees memory, which can wait for all other work on the GPU. So slots
  /// are given back while it runs.
  void abort() {
    auto aborting = std::async(std::launch::async, [this] { communicator_->abort(); });
    try {
      while (aborting.wait_for(1ms) != std::future_status::ready) report(communicator_->finished());
    } catch (Error const&) {
      aborting.wait();
    }
    while (!communicator_->drained()) std::this_thread::sleep_for(1ms);
    while (session_.issued() > 0) session_.onKernelEnded();
  }

  NcclSession& session_;
  std::unique_ptr<PairCommunicator> communicator_;
  std::uint64_t reported_ = 0;  ///< Counts the warm-up, which the session does not see.
};

}  // namespace

void issueUntilEnded(NcclSession& session, Library& library) { Issuer(session).run(library); }

}  // namespace kvferry::detail::transport::nccl
