#include "control/resolver.hpp"

#include <set>
#include <thread>

#include "kvferry/detail/fail.hpp"
#include "kvferry/detail/mutex.hpp"
#include "kvferry/detail/system.hpp"

namespace kvferry::detail::transport {
namespace {

constexpr std::size_t kMaxLookUps = 256;

}  // namespace

struct Resolver::Shared {
  Mutex mutex;
  std::function<void(Result)> deliver KVFERRY_GUARDED_BY(mutex);
  std::set<std::string> running KVFERRY_GUARDED_BY(mutex);
};

Resolver::Resolver(std::function<void(Result)> deliver) : shared_(std::make_shared<Shared>()) {
  shared_->deliver = std::move(deliver);
}

Resolver::~Resolver() {
  Lock const lock(shared_->mutex);
  shared_->deliver = nullptr;
}

void Resolver::lookUp(Address const& address) {
  Lock const lock(shared_->mutex);
  if (shared_->running.contains(address.toString())) return;
  if (shared_->running.size() >= kMaxLookUps) fail(ErrorCode::Busy, "{} names are being resolved already", kMaxLookUps);

  std::thread([shared = shared_, address] {
    nameThread("kvferry-dns");
    Result result{address.toString()};
    try {
      result.endpoints = resolve(address);
    } catch (std::exception const& error) {
      result.failure = error.what();
    }
    Lock const delivering(shared->mutex);
    shared->running.erase(result.address);
    if (shared->deliver) shared->deliver(std::move(result));
  }).detach();
  shared_->running.insert(address.toString());
}

}  // namespace kvferry::detail::transport
