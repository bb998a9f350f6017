#pragma once

#include "kvferry/memory.hpp"
#include "kvferry/units.hpp"

namespace kvferry::benchmarks {

// Each prints a table.
void blocks();
void copy(Memory memory, Bytes size);
void lookup();
void planning();

}  // namespace kvferry::benchmarks
