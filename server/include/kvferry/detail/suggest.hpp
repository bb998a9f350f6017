#pragma once

#include <span>
#include <string_view>

namespace kvferry::detail {

/// The one of `names` that the fewest edits turn `name` into. Empty if there are no names.
std::string_view nearestName(std::string_view name, std::span<std::string_view const> names);

}  // namespace kvferry::detail
