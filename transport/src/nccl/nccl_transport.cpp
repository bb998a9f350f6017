#include <future>
#include <list>
#include <thread>

#include <cstdlib>
#include "control/socket_address.hpp"
#include "kvferry/detail/cuda.hpp"
#include "kvferry/detail/fail.hpp"
#include "kvferry/detail/host_network.hpp"
#include "kvferry/detail/log.hpp"
#include "kvferry/detail/system.hpp"
#include "nccl/issuer.hpp"

namespace kvferry::detail {
namespace transport::nccl {
namespace {

constexpr auto kLongestAbort = std::chrono::seconds(10);

class NcclChannel final : public Channel {
 public:
  explicit NcclChannel(std::shared_ptr<NcclSession> session) : session_(std::move(session)) {}
  ~NcclChannel() override { session_->close(); }

  void onSignal(std::string const& bytes) override { session_->onSignal(bytes); }
  void close() override { session_->close(); }

  void send(unsigned lane, std::uint64_t tag, WireBuffer const& buffer, Bytes bytes, WireCompletion& done) override {
    session_->checkUse(End::Sending, lane);
    session_->post({lane, tag, buffer, bytes, &done});
  }

  void receive(unsigned lane, std::uint64_t tag, WireBuffer const& buffer, WireCompletion& done) override {
    session_->checkUse(End::Receiving, lane);
    session_->post({lane, tag, buffer, buffer.capacity, &done});
  }

 private:
  std::shared_ptr<NcclSession> const session_;
};

/// It shares ownership of all that it uses, so that it can be left behind if NCCL never returns.
class IssuingThread {
 public:
  IssuingThread(std::shared_ptr<NcclSession> session, std::shared_ptr<Library> library) : session_(std::move(session)) {
    std::packaged_task<void()> task([session = session_, library = std::move(library)] {
      nameThread("kvferry-nccl");
      issueUntilEnded(*session, *library);
    });
    ended_ = task.get_future();
    thread_ = std::thread(std::move(task));
  }

  ~IssuingThread() {
    if (endsBy(Clock::now())) {
      thread_.join();
    } else {
      log(LogLevel::Warning, "an NCCL communicator has not finished aborting, and is left behind");
      thread_.detach();
    }
  }

  void abandon() const { session_->abandon(); }
  bool endsBy(TimePoint deadline) const { return ended_.wait_until(deadline) == std::future_status::ready; }

 private:
  std::shared_ptr<NcclSession> const session_;
  std::future<void> ended_;
  std::thread thread_;
};

class NcclTransport final : public Transport {
 public:
  NcclTransport(Options const& options, std::shared_ptr<Library> library)
      : lanes_(options.lanes),
        library_(std::move(library)),
        completions_(std::make_shared<CompletionQueues>(options.lanes, options.wake)) {}

  ~NcclTransport() override {
    completions_->detachLanes();
    for (auto const& thread : threads_) thread.abandon();
    auto const deadline = Clock::now() + kLongestAbort;
    for (auto const& thread : threads_) thread.endsBy(deadline);
  }

  Abilities abilities() const override { return {.gpuSlots = true}; }

  /// Nothing is registered: if one end passed NCCL a registered buffer, the other would have to as well.
  WireBuffer registerBuffer(std::byte* data, Bytes size, Memory memory) override { return {data, size, memory}; }

  std::shared_ptr<Channel> open(Channel::End end, unsigned lanes, Channel::Events events) override {
    checkLanes(lanes, lanes_);
    threads_.remove_if([](IssuingThread const& thread) { return thread.endsBy(Clock::now()); });
    auto const session = std::make_shared<NcclSession>(end, lanes, std::move(events), library_->version(),
                                                       library_->scratch().memory, completions_);
    threads_.emplace_back(session, library_);
    auto channel = std::make_shared<NcclChannel>(session);
    session->start();
    return channel;
  }

  bool progress(unsigned lane) override { return completions_->deliver(lane); }
  Sleep prepareSleep(unsigned /*lane*/) override { return {}; }

 private:
  unsigned const lanes_;
  std::shared_ptr<Library> const library_;
  std::shared_ptr<CompletionQueues> const completions_;
  std::list<IssuingThread> threads_;
};

}  // namespace

std::unique_ptr<Transport> makeTransport(Transport::Options const& options, std::shared_ptr<Library> library) {
  checkLanes(options);
  return std::make_unique<NcclTransport>(options, std::move(library));
}

}  // namespace transport::nccl

std::unique_ptr<Transport> makeNcclTransport(Transport::Options const& options) {
  if (!options.gpu.isCuda()) fail(ErrorCode::Unsupported, "NCCL needs a GPU, and this cache is in host memory");
  cuda::require(options.gpu);
  return transport::nccl::makeTransport(options, transport::nccl::loadLibrary(options.gpu));
}

void selectNcclInterface(std::string const& listenHost, std::string const& dataInterface) {
  auto const names = dataInterface.empty() ? transport::interfaceOf(listenHost) : dataInterface;
  // Without the "=", NCCL takes each name as a prefix.
  if (names) ::setenv("NCCL_SOCKET_IFNAME", ("=" + *names).c_str(), 0);
}

NcclDescription describeNccl() {
  NcclDescription description;
  try {
    description.version = transport::nccl::loadedVersion();
    if (cuda::deviceCount() == 0) description.whyUnavailable = "NCCL needs a GPU: " + cuda::whyUnavailable();
  } catch (Error const& error) {
    description.whyUnavailable = error.what();
  }
  return description;
}

}  // namespace kvferry::detail
