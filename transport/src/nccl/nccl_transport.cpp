#include <future>
#include <list>
#include <thread>

#include "kvferry/detail/cuda.hpp"
#include "kvferry/detail/fail.hpp"
#include "kvferry/detail/log.hpp"
#include "kvferry/detail/system.hpp"
#include "kvferry/detail/ucx_settings.hpp"
#include "nccl/issuer.hpp"

namespace kvferry::detail {
namespace nccl {
namespace {

constexpr auto kLongestAbort = std::chrono::seconds(10);

class NcclChannel final : public Channel {
 public:
  explicit NcclChannel(std::shared_ptr<Conversation> conversation) : conversation_(std::move(conversation)) {}
  ~NcclChannel() override { conversation_->close(); }

  void onSignal(std::string const& bytes) override { conversation_->onSignal(bytes); }
  void close() override { conversation_->close(); }

  void send(unsigned lane, std::uint64_t tag, WireBuffer const& buffer, Bytes bytes, WireCompletion& done) override {
    conversation_->checkUse(End::Sending, lane);
    conversation_->post({lane, tag, buffer, bytes, &done});
  }

  void receive(unsigned lane, std::uint64_t tag, WireBuffer const& buffer, WireCompletion& done) override {
    conversation_->checkUse(End::Receiving, lane);
    conversation_->post({lane, tag, buffer, buffer.capacity, &done});
  }

 private:
  std::shared_ptr<Conversation> const conversation_;
};

/// It shares ownership of all that it uses, so that it can be left behind if NCCL never returns.
class IssuingThread {
 public:
  IssuingThread(std::shared_ptr<Conversation> conversation, std::shared_ptr<Library> library)
      : conversation_(std::move(conversation)) {
    std::packaged_task<void()> task([conversation = conversation_, library = std::move(library)] {
      nameThread("kvferry-nccl");
      issueUntilEnded(*conversation, *library);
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

  void abandon() const { conversation_->abandon(); }
  bool endsBy(TimePoint deadline) const { return ended_.wait_until(deadline) == std::future_status::ready; }

 private:
  std::shared_ptr<Conversation> const conversation_;
  std::future<void> ended_;
  std::thread thread_;
};

class NcclTransport final : public Transport {
 public:
  NcclTransport(Options const& options, std::shared_ptr<Library> library)
      : lanes_(options.lanes),
        library_(std::move(library)),
        outbox_(std::make_shared<Outbox>(options.lanes, options.wake)) {}

  ~NcclTransport() override {
    outbox_->shut();
    for (auto const& thread : threads_) thread.abandon();
    auto const deadline = Clock::now() + kLongestAbort;
    for (auto const& thread : threads_) thread.endsBy(deadline);
  }

  bool mayUseGpuSlots() const override { return true; }

  /// Nothing is registered: if one end passed NCCL a registered buffer, the other would have to as well.
  WireBuffer registerBuffer(std::byte* data, Bytes size, Memory memory) override { return {data, size, memory}; }

  std::shared_ptr<Channel> open(Channel::End end, unsigned lanes, Channel::Events events) override {
    checkLanes(lanes, lanes_);
    threads_.remove_if([](IssuingThread const& thread) { return thread.endsBy(Clock::now()); });
    auto const conversation = std::make_shared<Conversation>(end, lanes, std::move(events), library_->version(),
                                                             library_->scratch().memory, outbox_);
    threads_.emplace_back(conversation, library_);
    auto channel = std::make_shared<NcclChannel>(conversation);
    conversation->start();
    return channel;
  }

  bool progress(unsigned lane) override { return outbox_->deliver(lane); }
  Sleep prepareSleep(unsigned /*lane*/) override { return {}; }

 private:
  unsigned const lanes_;
  std::shared_ptr<Library> const library_;
  std::shared_ptr<Outbox> const outbox_;
  std::list<IssuingThread> threads_;
};

}  // namespace

std::unique_ptr<Transport> makeTransport(Transport::Options const& options, std::shared_ptr<Library> library) {
  checkLanes(options);
  return std::make_unique<NcclTransport>(options, std::move(library));
}

}  // namespace nccl

std::unique_ptr<Transport> makeNcclTransport(Transport::Options const& options) {
  if (!options.gpu.isCuda()) fail(ErrorCode::Unsupported, "NCCL needs a GPU, and this cache is in host memory");
  cuda::require(options.gpu);
  return nccl::makeTransport(options, nccl::loadLibrary(options.gpu));
}

NcclDescription describeNccl() {
  NcclDescription description;
  try {
    description.version = nccl::loadedVersion();
    if (cuda::deviceCount() == 0) description.whyUnavailable = "NCCL needs a GPU: " + cuda::whyUnavailable();
  } catch (Error const& error) {
    description.whyUnavailable = error.what();
  }
  return description;
}

}  // namespace kvferry::detail
