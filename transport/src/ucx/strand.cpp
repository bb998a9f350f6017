#include "ucx/strand.hpp"

#include <thread>

namespace kvferry::detail::ucx {
namespace {

constexpr auto kLongestAbandon = std::chrono::seconds(1);

}  // namespace

void Strand::post(std::uint64_t tag, WireBuffer const& buffer, Bytes bytes, WireCompletion& done) {
  if (handshake_->ended()) return failOperation(done);
  try {
    if (!worker_) throw Error(ErrorCode::Internal, "a channel was used before it was ready");
    enqueue(tag, buffer, bytes, done);
  } catch (Error const& error) {
    handshake_->fail(error);
    failOperation(done);
  }
}

bool Strand::advance() {
  if (finished_) return false;
  bool const happened = ownWorker() != nullptr && worker_->progress();
  if (!handshake_->ended()) {
    try {
      return startOrWork() || happened;
    } catch (Error const& error) {
      handshake_->fail(error);
      return true;
    }
  }
  if (worker_ && !windDown()) return happened;
  finish();
  return true;
}

bool Strand::startOrWork() {
  if (worker_) return work();
  if (handshake_->terms() == nullptr) return false;
  worker_ = lane_.workerFor(handshake_->end(), terms().sameHost);
  start();
  return true;
}

void Strand::abandon() {
  handshake_->abandon();
  auto const deadline = Clock::now() + kLongestAbandon;
  while (worker_ && !windDown() && Clock::now() < deadline) {
    if (!worker_->progress()) std::this_thread::sleep_for(std::chrono::microseconds(100));
  }
  finish();
}

void Strand::finish() {
  if (worker_) letGo();
  handshake_->laneLetGo();
  finished_ = true;
}

ucp_request_param_t Strand::parametersFor(WireBuffer const& buffer) const {
  ucp_request_param_t parameters{};
  parameters.op_attr_mask = UCP_OP_ATTR_FIELD_MEMORY_TYPE;
  parameters.memory_type = memoryType(buffer.memory);
  if (auto const* const registration = static_cast<Registration const*>(buffer.registration)) {
    parameters.memh = terms().sameHost ? registration->sameHost : registration->network;
    if (parameters.memh != nullptr) parameters.op_attr_mask |= UCP_OP_ATTR_FIELD_MEMH;
  }
  return parameters;
}

}  // namespace kvferry::detail::ucx
