#pragma once

#include <span>
#include <string_view>

/// Each takes the arguments after its name, prints a table, and throws kvferry::Error for bad input.
namespace kvferry::benchmarks {

using MicrobenchArguments = std::span<std::string_view const>;

void blocks(MicrobenchArguments arguments);
void copy(MicrobenchArguments arguments);
void lookup(MicrobenchArguments arguments);
void planning(MicrobenchArguments arguments);

}  // namespace kvferry::benchmarks
