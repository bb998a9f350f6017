#pragma once

#include <cstdint>
#include <string>
#include <unordered_map>

#include "ucx/context.hpp"
#include "ucx/wire.hpp"

namespace kvferry::detail::transport::ucx {

/// Takes a channel's messages, from inside UcpWorker::progress.
class MessageSink {
 public:
  /// `data` lasts until the call returns.
  virtual void onMessage(MessageHeader const& header, std::byte const* data, Bytes size) = 0;

  /// The sink owns `descriptor` unless it throws, and must fetch or release it.
  virtual void onRendezvous(MessageHeader const& header, void* descriptor, Bytes size) = 0;

  /// What one of those threw.
  virtual void onBadMessage(Error const& error) = 0;

 protected:
  ~MessageSink() = default;
};

/// A UCP worker, for one thread at a time. Messages for a key that nobody listens to are dropped as they arrive.
class UcpWorker {
 public:
  explicit UcpWorker(UcpContext const& context);
  UcpWorker(UcpWorker const&) = delete;
  UcpWorker& operator=(UcpWorker const&) = delete;
  ~UcpWorker();

  ucp_worker_h get() const { return worker_.get(); }
  int fd() const { return fd_; }
  std::string address() const;

  /// Puts the worker's descriptor in `epoll` for as long as it lives.
  void watchWith(int epoll);

  void listen(std::uint64_t key, MessageSink& sink) { sinks_[key] = &sink; }
  void forget(std::uint64_t key) { sinks_.erase(key); }

  bool progress() { return ucp_worker_progress(get()) != 0; }

  /// Whether the descriptor will now report the next event.
  bool arm() { return ucp_worker_arm(get()) == UCS_OK; }

 private:
  static ucs_status_t dispatch(void* self, void const* header, std::size_t headerSize, void* data, std::size_t size,
                               ucp_am_recv_param_t const* attributes);

  std::unordered_map<std::uint64_t, MessageSink*> sinks_;
  Owner<ucp_worker, ucp_worker_destroy> worker_;
  int epoll_ = -1;
  int fd_ = -1;
};

}  // namespace kvferry::detail::transport::ucx
