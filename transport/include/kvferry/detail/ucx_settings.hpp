#pragma once

#include <string>
#include <utility>
#include <vector>

#include "kvferry/detail/transport.hpp"

struct ucp_config;

namespace kvferry::detail {

/// Names as in UCX's environment variables, without "UCX_", and their values.
using UcxSettings = std::vector<std::pair<std::string, std::string>>;

/// How kvferry tunes UCX. A default is left out if the user has set its UCX_* variable; what `options` demands
/// (tcpOnly, dataInterface, dataPorts) is not. Throws InvalidArgument for an unknown address or interface, or bad
/// ports.
UcxSettings ucxSettings(Memory gpu, UcxOptions const& options);

/// Applies `settings` to a ucp_config_t, spelled as the loaded UCX expects. A later entry overrides an earlier one.
/// It also sends UCX's log to ours, which keeps it off stdout. Throws InvalidArgument.
void applyUcxSettings(UcxSettings const& settings, ucp_config* config);

}  // namespace kvferry::detail
