#pragma once

#include <cstddef>
#include <vector>

namespace kvferry::test {

/// Unlike a cudaMemcpy, this shows that kernels on GPU 0 can address the bytes. Empty if they cannot.
std::vector<std::byte> readByKernel(std::byte const* data, std::size_t size);

}  // namespace kvferry::test
