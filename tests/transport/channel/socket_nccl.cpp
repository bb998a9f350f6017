#include "transport/channel/socket_nccl.hpp"

#include <sys/socket.h>
#include <sys/un.h>

#include <array>
#include <atomic>
#include <cerrno>
#include <deque>
#include <mutex>
#include <span>

#include "kvferry/detail/system.hpp"

namespace kvferry::test {
namespace {

using namespace detail;

class SocketCommunicator final : public transport::nccl::PairCommunicator {
 public:
  SocketCommunicator(std::string const& uniqueId, Channel::End end) : sending_(end == Channel::End::Sending) {
    uniqueId.copy(&address_.sun_path[1], sizeof address_.sun_path - 1);
    if (sending_) return;
    listener_ = newSocket();
    if (bind(listener_.get(), address(), sizeof address_) != 0 || listen(listener_.get(), 1) != 0) {
      throw Error(ErrorCode::System, "cannot listen");
    }
  }

  bool settled() override {
    if (!socket_) connect();
    callable_ = socket_ && !std::exchange(justCalled_, false);
    return callable_;
  }

  void begin(std::byte* data, Bytes size) override {
    if (!std::exchange(callable_, false)) throw Error(ErrorCode::Internal, "a call before the last one had settled");
    transfers_.emplace_back(data, size);
    justCalled_ = true;
  }

  std::uint64_t finished() override {
    std::lock_guard const lock(mutex_);
    while (!transfers_.empty()) {
      auto& rest = transfers_.front();
      auto const moved = sending_ ? send(socket_.get(), rest.data(), rest.size(), MSG_NOSIGNAL)
                                  : recv(socket_.get(), rest.data(), rest.size(), 0);
      if (moved < 0 && (errno == EAGAIN || sending_)) break;
      rest = rest.subspan(moved > 0 ? moved : rest.size());
      if (!rest.empty()) continue;
      transfers_.pop_front();
      ++finished_;
    }
    return finished_;
  }

  void abort() noexcept override {
    std::lock_guard const lock(mutex_);
    finished_ += transfers_.size();
    transfers_.clear();
    socket_ = {};
  }

  bool drained() noexcept override { return true; }

 private:
  static FileDescriptor newSocket() { return FileDescriptor(socket(AF_UNIX, SOCK_STREAM | kFlags, 0)); }
  sockaddr const* address() const { return reinterpret_cast<sockaddr const*>(&address_); }

  void connect() {
    if (!sending_) {
      socket_ = FileDescriptor(accept4(listener_.get(), nullptr, nullptr, kFlags));
    } else if (auto attempt = newSocket(); ::connect(attempt.get(), address(), sizeof address_) == 0) {
      socket_ = std::move(attempt);
    }
  }

  static constexpr int kFlags = SOCK_NONBLOCK | SOCK_CLOEXEC;

  bool const sending_;
  sockaddr_un address_{.sun_family = AF_UNIX};
  FileDescriptor listener_;
  FileDescriptor socket_;
  std::mutex mutex_;
  std::deque<std::span<std::byte>> transfers_;
  std::uint64_t finished_ = 0;
  bool justCalled_ = false;
  bool callable_ = false;
};

class SocketLibrary : public transport::nccl::Library {
 public:
  std::string version() const override { return "2.0.1"; }

  /// Each channel's thread has its own, since a GPU's writes to the real one are no data race.
  WireBuffer scratch() const override {
    thread_local std::array<std::byte, 64> bytes{};
    return {bytes.data(), bytes.size()};
  }

  std::string newUniqueId() override { return "kvferry-test-" + randomId(); }

  std::unique_ptr<transport::nccl::PairCommunicator> join(std::string const& uniqueId, Channel::End end) override {
    return std::make_unique<SocketCommunicator>(uniqueId, end);
  }
};

std::atomic<unsigned> joinsRefused = 0;

class BrokenLibrary final : public SocketLibrary {
 public:
  std::unique_ptr<transport::nccl::PairCommunicator> join(std::string const& /*uniqueId*/,
                                                          Channel::End /*end*/) override {
    ++joinsRefused;
    throw Error(ErrorCode::System, "cannot attach the peer's shared memory");
  }
};

}  // namespace

std::shared_ptr<transport::nccl::Library> socketNccl() { return std::make_shared<SocketLibrary>(); }

std::shared_ptr<transport::nccl::Library> brokenNccl() { return std::make_shared<BrokenLibrary>(); }

unsigned brokenNcclJoins() { return joinsRefused; }

}  // namespace kvferry::test
