#pragma once

#include <optional>

#include "host/memory_file.hpp"
#include "kvferry/detail/allocation.hpp"
#include "kvferry/detail/sharing.hpp"

namespace kvferry::detail::bufferpool {

/// Every Allocation is one of these. They are listed by address, because a layout holds only pointers.
class KnownAllocation final : public Allocation {
 public:
  struct Backing {
    std::shared_ptr<std::byte> bytes;
    std::optional<MemoryFile> file;      ///< For exportable host memory.
    std::shared_ptr<void> registration;  ///< Last, so that it ends before the bytes do.
  };

  static std::shared_ptr<KnownAllocation> adopt(Backing backing, Bytes size, Memory memory);

  /// The live allocation that holds all of `extent`, or null.
  static std::shared_ptr<KnownAllocation> holding(Extent extent);

  ~KnownAllocation() override;

  std::optional<MemoryFile> const& file() const { return backing_.file; }

 private:
  KnownAllocation(Backing backing, Bytes size, Memory memory);

  Backing backing_;
};

}  // namespace kvferry::detail::bufferpool
