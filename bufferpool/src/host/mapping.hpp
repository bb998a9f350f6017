#pragma once

#include <cstddef>
#include <memory>

#include "kvferry/units.hpp"

/// Mappings are unmapped with their last pointer. Large ones are aligned for huge pages, and ask for them.
namespace kvferry::detail::bufferpool {

constexpr Bytes kHugePage = 2_MiB;

Bytes pageSize();

/// Throws OutOfMemory if the host cannot give `size` more bytes.
void requireHostBytes(Bytes size);

std::shared_ptr<std::byte> mapPrivate(Bytes size);

/// `protection` is as for mmap.
std::shared_ptr<std::byte> mapShared(int fd, Bytes size, int protection);

/// Gives every page of an empty, mapped memfd its memory, so that no later access can fail. Throws OutOfMemory.
void commit(int fd, std::byte* data, Bytes size);

/// Fills the page tables, so that the first read takes no faults.
void prefault(std::byte const* data, Bytes size);

}  // namespace kvferry::detail::bufferpool
