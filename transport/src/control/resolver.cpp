#include "control/resolver.hpp"

#include <mutex>
#include <set>
#include <thread>

#include "kvferry/detail/fail.hpp"
#include "kvferry/detail/system.hpp"

namespace kvferry::detail {
namespace {

constexpr std::size_t kMaxLookUps = 256;

}  // namespace

struct Resolver::Shared {
  std::mutex mutex;
  std::function<void(Result)> deliver;
  std::set<std::string> running;
};

Resolver::Resolver(std::function<void(Result)> deliver) : shared_(std::make_shared<Shared>()) {
  shared_->deliver = std::move(deliver);
}

Resolver::~Resolver() {
  std::scoped_lock const lock(shared_->mutex);
  shared_->deliver = nullptr;
}

void Resolver::lookUp(Address const& address) {
  std::scoped_lock const lock(shared_->mutex);
  if (shared_->running.contains(address.toString())) return;
  if (shared_->running.size() >= kMaxLookUps) fail(ErrorCode::Busy, "{} names are being resolved already", kMaxLookUps);

  std::thread([shared = shared_, address] {
    nameThread("kvferry-dns");
    Result result{address.toString()};
    try {
      result.endpoints = Endpoint::resolve(address);
    } catch (std::exception const& error) {
      result.failure = error.what();
    }
    std::scoped_lock const delivering(shared->mutex);
    shared->running.erase(result.address);
    if (shared->deliver) shared->deliver(std::move(result));
  }).detach();
  shared_->running.insert(address.toString());
}

}  // namespace kvferry::detail
