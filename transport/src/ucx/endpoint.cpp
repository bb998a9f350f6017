#include "ucx/endpoint.hpp"

#include <fmt/core.h>
#include "kvferry/detail/check.hpp"

namespace kvferry::detail::transport::ucx {

void LaneEndpoint::post(std::uint64_t tag, WireBuffer const& buffer, Bytes bytes, WireCompletion& done) {
  if (handshake_->ended()) return failOperation(done);
  try {
    if (!worker_) throw Error(ErrorCode::Internal, "a channel was used before it was ready");
    KVFERRY_CHECK(bytes <= buffer.capacity);
    enqueue(tag, buffer, bytes, done);
  } catch (Error const& error) {
    handshake_->fail(error);
    failOperation(done);
  }
}

bool LaneEndpoint::advance() {
  if (finished_) return false;

  if (!handshake_->ended()) {
    try {
      return startOrWork();
    } catch (Error const& error) {
      handshake_->fail(error);
      return true;
    }
  }
  if (worker_ && !drain()) return false;
  finish();
  return true;
}

bool LaneEndpoint::startOrWork() {
  if (worker_) return work();
  if (handshake_->terms() == nullptr) return false;
  worker_ = terms().sameHost ? lane_.sameHostWorker() : networkWorker();
  start();
  return true;
}

void LaneEndpoint::finish() {
  KVFERRY_CHECK(!finished_ && handshake_->ended());
  if (worker_) release();
  handshake_->laneReleased();
  finished_ = true;
}

ucp_ep_h LaneEndpoint::dial(UcpWorker const& from, std::string const& address) {
  std::string const padded = paddedAddress(address);
  ucp_ep_params_t parameters{};
  parameters.field_mask =
      UCP_EP_PARAM_FIELD_REMOTE_ADDRESS | UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE | UCP_EP_PARAM_FIELD_ERR_HANDLER;
  parameters.address = reinterpret_cast<ucp_address_t const*>(padded.data());
  parameters.err_mode = UCP_ERR_HANDLING_MODE_PEER;
  parameters.err_handler = {
      [](void* self, ucp_ep_h, ucs_status_t status) { static_cast<LaneEndpoint*>(self)->endpointStatus_ = status; },
      this};

  ErrorTrap const trap;
  ucp_ep_h endpoint = nullptr;
  ucs_status_t const status = ucp_ep_create(from.get(), &parameters, &endpoint);
  auto const& version = handshake_->own().version;
  if (status == UCS_ERR_UNREACHABLE && version != terms().peerVersion) {
    // A dead peer gives the same status: its port refuses, and on one host its shared memory is no route any more.
    bool const lasting = saysNoCommonTransport(trap.firstError()) && !terms().sameHost;
    trap.check(status, fmt::format("find a route from release {} to release {}", version, terms().peerVersion),
               lasting ? ErrorCode::Mismatch : ErrorCode::Unreachable);
  }
  trap.check(status, "reach the peer", ErrorCode::Unreachable);
  return endpoint;
}

UcpRequest LaneEndpoint::closeEndpoint(ucp_ep_h endpoint) {
  ucp_request_param_t parameters{};
  parameters.op_attr_mask = UCP_OP_ATTR_FIELD_FLAGS;
  parameters.flags = UCP_EP_CLOSE_FLAG_FORCE;
  ucs_status_ptr_t const result = ucp_ep_close_nbx(endpoint, &parameters);
  return UcpRequest(UCS_PTR_IS_PTR(result) ? result : nullptr);
}

ucp_request_param_t LaneEndpoint::parametersFor(WireBuffer const& buffer) const {
  ucp_request_param_t parameters{};
  parameters.op_attr_mask = UCP_OP_ATTR_FIELD_MEMORY_TYPE;
  parameters.memory_type = memoryType(buffer.memory);
  if (auto const* const registration = static_cast<Registration const*>(buffer.registration)) {
    auto* const network = handshake_->end() == Channel::End::Sending ? registration->dialling : registration->answering;
    parameters.memh = terms().sameHost ? registration->sameHost : network;
    if (parameters.memh != nullptr) parameters.op_attr_mask |= UCP_OP_ATTR_FIELD_MEMH;
  }
  return parameters;
}

}  // namespace kvferry::detail::transport::ucx
