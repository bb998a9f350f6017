#pragma once

#include "kvferry/detail/ucx_settings.hpp"
#include "kvferry/units.hpp"

namespace kvferry::detail::transport::ucx {

/// The sizes of UCX's own buffers in this process: ours, or the user's.
struct Segments {
  Bytes tcpSend = 0;
  Bytes tcpReceive = 0;
  Bytes sharedMemory = 0;
};

Segments segments(UcxOptions const& options);

/// Adds a setting unless the user's environment has it.
void addDefault(UcxSettings& settings, std::string const& name, std::string value);

}  // namespace kvferry::detail::transport::ucx
