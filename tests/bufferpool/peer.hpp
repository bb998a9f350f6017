#pragma once

#include <string>
#include <vector>

#include "kvferry/detail/allocation.hpp"
#include "kvferry/detail/sharing.hpp"
#include "support/child.hpp"

namespace kvferry::test {

using Contents = std::vector<std::byte>;

Contents pattern(Bytes size, unsigned seed);
Contents contentsOf(detail::Extent extent, Memory memory);

/// Two allocations, and four extents of which one is empty and two share an allocation. Extent N holds pattern N.
struct SamplePool {
  explicit SamplePool(Memory memory, detail::Allocation::Reach reach = {});

  static std::string note();

  std::shared_ptr<detail::Allocation> large;
  std::shared_ptr<detail::Allocation> small;
  std::vector<detail::Extent> extents;
};

/// What is wrong with an import of a SamplePool, or nothing.
std::string differenceFromSample(detail::Import const& import);

/// The reference as it seems from another PID namespace, where its process cannot be found.
std::string fromElsewhere(std::string const& reference);

/// This program, started again, because CUDA does not survive a fork. Its arguments are one of:
///   export MEMORY [UID]     says the reference of a SamplePool, then answers each line with the first byte of the pool
///   import REFERENCE [UID]  says "ok", or what went wrong
class Peer {
 public:
  explicit Peer(Words const& arguments, std::string const& socketDir = {});

  /// Empty if it says nothing.
  std::string readLine() const { return readLineFrom(sockets_.ours).value_or(""); }
  int firstByte() const;
  void kill() { child_.kill(); }
  void suspend() const { child_.suspend(); }

 private:
  SocketPair sockets_;
  Child child_;
};

}  // namespace kvferry::test
