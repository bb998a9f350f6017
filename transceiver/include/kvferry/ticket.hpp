#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "kvferry/topology.hpp"
#include "kvferry/units.hpp"

namespace kvferry {

/// How to reach one rank. It is fixed from start-up.
struct Descriptor {
  std::string address;  ///< HOST:PORT
  Topology topology;
  Rank rank = 0;

  /// Random for each start, so that a ticket cannot outlive the process that issued it. 0 accepts any process at this
  /// address, which is safe only if transfer ids are never reused.
  std::uint64_t incarnation = 0;

  /// Printable, without spaces or quotes. Parsing throws InvalidArgument.
  std::string toString() const;
  static Descriptor parse(std::string_view text);

  friend bool operator==(Descriptor const&, Descriptor const&) = default;
};

/// All that a receiver needs to fetch a request. An offer gives one, and a scheduler can build one before the offer
/// exists.
struct Ticket {
  std::string id;  ///< 1 to 256 printable ASCII characters without spaces, the same on all ranks of the request.
  Tokens tokens = 0;
  std::vector<Descriptor> ranks;  ///< The context ranks that hold the request.

  /// One ticket from those of a request's ranks. Throws Mismatch if they disagree.
  static Ticket merge(std::span<Ticket const> tickets);

  /// Printable, without spaces or quotes. Parsing throws InvalidArgument.
  std::string toString() const;
  static Ticket parse(std::string_view text);

  friend bool operator==(Ticket const&, Ticket const&) = default;
};

/// A transfer id that cannot be guessed.
std::string newTransferId();

}  // namespace kvferry
