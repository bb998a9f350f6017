#pragma once

#include <atomic>
#include <memory>

namespace kvferry::detail::transceiver {

/// Keeps `object` until the process ends. It is for what can no longer be freed safely: memory that a wedged GPU may
/// still write to, or threads that exist only in the parent of a fork. It takes no lock, so a forked child may call it.
inline void abandon(std::shared_ptr<void> object) {
  struct Kept {
    std::shared_ptr<void> object;
    Kept* next = nullptr;
  };
  static std::atomic<Kept*> list = nullptr;
  auto* kept = new Kept{std::move(object)};
  kept->next = list.exchange(kept);
}

}  // namespace kvferry::detail::transceiver
