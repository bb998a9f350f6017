#include "ucx/worker.hpp"

#include <sys/epoll.h>

#include <cstring>

#include "kvferry/detail/fail.hpp"

namespace kvferry::detail::transport::ucx {

UcpWorker::UcpWorker(UcpContext const& context) {
  ErrorTrap const trap;
  ucp_worker_params_t parameters{};
  parameters.field_mask = UCP_WORKER_PARAM_FIELD_THREAD_MODE | UCP_WORKER_PARAM_FIELD_FLAGS;
  parameters.thread_mode = UCS_THREAD_MODE_SERIALIZED;
  parameters.flags = UCP_WORKER_FLAG_IGNORE_REQUEST_LEAK;
  ucp_worker_h worker = nullptr;
  trap.check(ucp_worker_create(context.get(), &parameters, &worker), "create a worker");
  worker_.reset(worker);

  ucp_am_handler_param_t handler{};
  handler.field_mask = UCP_AM_HANDLER_PARAM_FIELD_ID | UCP_AM_HANDLER_PARAM_FIELD_FLAGS |
                       UCP_AM_HANDLER_PARAM_FIELD_CB | UCP_AM_HANDLER_PARAM_FIELD_ARG;
  handler.id = kMessageId;
  handler.flags = UCP_AM_FLAG_WHOLE_MSG;
  handler.cb = dispatch;
  handler.arg = this;
  trap.check(ucp_worker_set_am_recv_handler(worker, &handler), "set a message handler");

  trap.check(ucp_worker_get_efd(worker, &fd_), "give a worker's descriptor");
}

void UcpWorker::watchWith(int epoll) {
  epoll_ = epoll;
  epoll_event interest{.events = EPOLLIN};
  if (epoll_ctl(epoll_, EPOLL_CTL_ADD, fd_, &interest) != 0) failSystem("cannot watch a UCX worker");
}

UcpWorker::~UcpWorker() {
  if (epoll_ < 0) return;
  epoll_ctl(epoll_, EPOLL_CTL_DEL, fd_, nullptr);
  // UCX defers part of closing an endpoint, and complains of what is left.
  for (int turn = 0; turn < 4; ++turn) progress();
}

std::string UcpWorker::address() const {
  ErrorTrap const trap;
  ucp_worker_attr_t attributes{};
  attributes.field_mask = UCP_WORKER_ATTR_FIELD_ADDRESS;
  trap.check(ucp_worker_query(get(), &attributes), "give a worker's address");
  std::string bytes(reinterpret_cast<char const*>(attributes.address), attributes.address_length);
  ucp_worker_release_address(get(), attributes.address);
  return bytes;
}

ucs_status_t UcpWorker::dispatch(void* self, void const* header, std::size_t headerSize, void* data, std::size_t size,
                                 ucp_am_recv_param_t const* attributes) {
  if (headerSize < sizeof(MessageHeader)) return UCS_OK;
  MessageHeader fields;
  std::memcpy(&fields, header, sizeof fields);
  auto const& sinks = static_cast<UcpWorker*>(self)->sinks_;
  auto const found = sinks.find(fields.key);
  if (found == sinks.end()) return UCS_OK;

  MessageSink& sink = *found->second;
  try {
    if ((attributes->recv_attr & UCP_AM_RECV_ATTR_FLAG_RNDV) != 0) {
      sink.onRendezvous(fields, data, size);
      return UCS_INPROGRESS;
    }
    sink.onMessage(fields, static_cast<std::byte const*>(data), size);
  } catch (Error const& error) {
    sink.onBadMessage(error);
  } catch (std::bad_alloc const&) {
    sink.onBadMessage(Error(ErrorCode::OutOfMemory, "no memory for a chunk that arrived early"));
  }
  return UCS_OK;
}

}  // namespace kvferry::detail::transport::ucx
