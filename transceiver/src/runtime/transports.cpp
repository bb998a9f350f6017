#include "runtime/transports.hpp"

#include <algorithm>

#include "kvferry/detail/check.hpp"
#include "kvferry/detail/log.hpp"

namespace kvferry::detail::transceiver {

Transports::Transports(Path option, TransportFactory ownTransport, Transport::Options options, UcxOptions ucx,
                       std::function<void(std::exception_ptr)> onError)
    : rows_(stagedPathsFor(option)),
      ownTransport_(std::move(ownTransport)),
      options_(std::move(options)),
      ucx_(std::move(ucx)),
      starter_("kvferry-starter", std::move(onError)) {
  KVFERRY_CHECK(!rows_.empty() && rows_.size() <= kMostTransports);
  for (std::size_t row = 0; row < rows_.size(); ++row) {
    try {
      if (rows_[row].start != StagedPath::Start::OnDemand) create(row);
    } catch (Error const& error) {
      giveUp(row, error);
    }
  }
}

void Transports::giveUpPrimary(Error const& error) { giveUp(primaryRow_, error); }

void Transports::giveUp(std::size_t row, Error const& error) {
  bool const isMistake = error.code() == ErrorCode::InvalidArgument || error.code() == ErrorCode::Internal;
  if (rows_[row].start != StagedPath::Start::IfPossible || isMistake) throw Error(error);
  running_[row] = nullptr;
  owned_[row].reset();
  if (primaryRow_ == row) ++primaryRow_;
  problem_ = error.what();
  log(LogLevel::Warning, "going on without RDMA and UCX's shared memory: {}", problem_);
}

void Transports::create(std::size_t row) {
  if (owned_[row]) return;
  auto options = options_;
  if (rows_[row].slots == SlotMemory::Host) options.gpu = Memory::host();
  owned_[row] = ownTransport_ ? ownTransport_(options) : rows_[row].create(options, ucx_);
  running_[row] = owned_[row].get();
}

std::size_t Transports::rowOf(Carrier carrier) const {
  if (carrier == Carrier::UcxWithoutTcp && !has(carrier)) carrier = Carrier::Ucx;
  auto const row = std::ranges::find(rows_, carrier, &StagedPath::carrier);
  KVFERRY_CHECK(row != rows_.end());
  return static_cast<std::size_t>(row - rows_.begin());
}

void Transports::start(Carrier carrier, std::function<void(std::optional<Error>)> done) {
  starter_.post([this, row = rowOf(carrier), done = std::move(done)] {
    try {
      create(row);
    } catch (Error const& error) {
      if (error.code() == ErrorCode::Internal) throw;
      return done(error);
    }
    done(std::nullopt);
  });
}

void Transports::introduce(wire::Identity& self) const {
  for (std::size_t row = 0; row < rows_.size(); ++row) {
    if (running_[row] != nullptr) self.paths.emplace_back(rows_[row].protocol);
  }
  auto& network = self.network.value();
  if (primary().abilities().sharedMemory) network.links.push_back(Link::SharedMemory);
  if (primary().abilities().rdma) network.links.push_back(Link::Rdma);
  network.problem = problem_;
}

}  // namespace kvferry::detail::transceiver
