#pragma once

#include <string_view>

namespace kvferry {

/// The release, as MAJOR.MINOR.PATCH.
std::string_view version() noexcept;

}  // namespace kvferry
