#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <variant>
#include <vector>

#include "kvferry/detail/plan.hpp"

/// The one copy primitive. Packing, unpacking, re-sharding and changing block size or memory order are all this call.
namespace kvferry::detail {

/// A request's blocks in a pool.
struct Paged {
  Layout const* layout = nullptr;
  Blocks const* blocks = nullptr;
};

/// A staging chunk: the boxes one after another with no padding, each ordered layer, token, head.
struct Dense {
  std::byte* data = nullptr;
};

/// A staging chunk in the lossless format of codec.hpp, whose EncodedShape is valid. On a GPU it is aligned to 16
/// bytes.
struct Encoded {
  std::byte* data = nullptr;
  Bytes size = 0;  ///< A source's length, which is not trusted. A destination has room for EncodedShape::mostBytes().
};

/// As a destination: the source is only read, for its checksum.
struct Nowhere {};

using Side = std::variant<Paged, Dense, Encoded, Nowhere>;

/// At least one side is Paged, and checkBoxes has passed for each that is.
struct Copy {
  std::span<Box const> boxes;
  Side source;
  Side destination;

  /// Whether to sum a hash of each cell's bytes and logical position. The sum is the same on the CPU and the GPU, for
  /// any layout, and the sums of disjoint boxes add up (mod 2^64) to that of their union.
  bool checksum = false;
};

/// The pool's memory that holds the boxes' cells, in a Dense chunk's order, with what adjoins merged. It is empty if
/// that takes more than `most` runs. checkBoxes has passed.
std::vector<std::span<std::byte>> listRuns(Paged pool, std::span<Box const> boxes, std::size_t most);

/// Runs copies in order, on the CPU or on one stream of a GPU. For one thread at a time.
/// A GPU's tables are allocated at construction. Any call throws if the GPU fails, and not always DeviceFault. The
/// copier must then be destroyed, which waits for the launches that still touch the memory.
class Copier {
 public:
  struct Done {
    std::uint64_t cookie = 0;
    std::uint64_t checksum = 0;
    Bytes encodedBytes = 0;  ///< The length of an Encoded destination.
    bool malformed = false;  ///< An Encoded source was. The boxes' cells then hold anything.
  };

  /// How much of a block table one launch on a GPU takes. A copy with more is split into several launches.
  enum class Tables {
    Short,  ///< Enough for a staging chunk.
    Batch,  ///< Enough for 24 MiB of chunks in fragments of 256 bytes.
    Long,   ///< Enough for both sides of 256K tokens at one token a block.
  };

  /// `executor` must be able to address both sides of every copy.
  static std::unique_ptr<Copier> create(Memory executor, Tables tables = Tables::Long);

  /// What a copier for a GPU holds on that GPU, and again in pinned memory. One for the CPU holds nothing.
  static Bytes bytesOnGpu(Tables tables);

  virtual ~Copier() = default;

  /// Whether add() would now return without waiting for earlier copies.
  virtual bool hasRoom() = 0;

  /// The CPU copies before it returns. A GPU copy joins a batch, which is one kernel launch on at most the largest
  /// `maxSms` of its copies (0 for all SMs). Only the memory itself must outlive the call.
  virtual void add(Copy const& copy, std::uint64_t cookie, unsigned maxSms = 0) = 0;

  /// Launches the batch, if there is one.
  virtual void flush() = 0;

  /// The oldest copy not yet reported, if it has finished and its bytes are visible to every thread, stream and NIC.
  /// Never blocks.
  virtual std::optional<Done> poll() = 0;

  /// Kernel launches so far.
  virtual std::uint64_t launches() const { return 0; }

  /// Adds, flushes and waits, with no other copy pending.
  Done complete(Copy const& copy, unsigned maxSms = 0);

  /// The same, for its checksum.
  std::uint64_t run(Copy const& copy, unsigned maxSms = 0) { return complete(copy, maxSms).checksum; }
};

}  // namespace kvferry::detail
