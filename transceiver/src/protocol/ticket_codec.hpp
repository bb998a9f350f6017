#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "kvferry/ticket.hpp"

/// The bytes inside the printable forms. Decoding throws Protocol.
namespace kvferry::detail::wire {

std::vector<std::uint8_t> encodeTicket(Ticket const& ticket);
Ticket decodeTicket(std::span<std::uint8_t const> bytes);

std::vector<std::uint8_t> encodeDescriptor(Descriptor const& descriptor);
Descriptor decodeDescriptor(std::span<std::uint8_t const> bytes);

}  // namespace kvferry::detail::wire
