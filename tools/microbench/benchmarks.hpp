#pragma once

#include <span>
#include <string_view>

/// Each takes the arguments after its name, prints a table, and throws kvferry::Error for bad input.
namespace kvferry::microbench {

using Arguments = std::span<std::string_view const>;

void blocks(Arguments arguments);
void copy(Arguments arguments);
void planning(Arguments arguments);

}  // namespace kvferry::microbench
