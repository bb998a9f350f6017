#pragma once

#include <list>
#include <string>

#include "kvferry/fallback_pool.hpp"

namespace kvferry::detail::bufferpool {

/// The accounts of fallback buffers under a cap. It allocates and frees no buffer itself, so that its owner can do
/// those slow things unlocked. Not thread-safe.
class FallbackTable {
 public:
  using Request = FallbackPool::Request;

  struct Buffer {
    std::string name;
    Bytes size = 0;
    bool reserved = false;
    bool leased = false;
    std::shared_ptr<std::byte> bytes;
  };

  /// Permission to free `dropped` and then allocate. Until it is ended, the larger of the two counts against the cap.
  struct Growth {
    std::list<Buffer> dropped;
    Bytes claim = 0;
  };

  /// Which idle, unreserved buffers of other names a growth drops.
  enum class Eviction { AsNeeded, All };

  explicit FallbackTable(Bytes cap) : cap_(cap) {}

  /// Leases the best idle fit, or returns null.
  std::byte* reuse(Request const& request);

  std::optional<Growth> beginGrowth(Request const& request, Eviction eviction);

  /// `bytes` becomes a leased buffer. It is null if the allocation failed.
  void endGrowth(Growth const& growth, Request const& request, std::shared_ptr<std::byte> bytes);

  void giveBack(std::byte const* data);

  /// Whether the request could be met if every lease ended.
  bool canEverMeet(Request const& request) const;

  Bytes reservedBytes() const;
  void addTo(BufferStats& sum) const;

 private:
  template <class Predicate>
  Bytes bytesWhere(Predicate predicate) const;

  Bytes cap_;
  Bytes claimed_ = 0;
  std::uint64_t allocations_ = 0;
  std::uint64_t uses_ = 0;
  std::list<Buffer> buffers_;  ///< The one freed last comes first.
};

}  // namespace kvferry::detail::bufferpool
