#pragma once

#include "kvferry/ticket.hpp"

namespace kvferry::detail {

/// Both throw InvalidArgument, or Mismatch for ranks that do not belong together.
void check(Descriptor const& descriptor);
void check(Ticket const& ticket);

}  // namespace kvferry::detail
