#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "kvferry/detail/sha256.hpp"

namespace kvferry::detail::kvcache {

struct TensorSample {
  std::string name;
  Sha256::Value digest{};  ///< Of its type, its shape and a sample of its bytes.

  friend auto operator<=>(TensorSample const&, TensorSample const&) = default;
};

/// Samples every tensor of a checkpoint's files. The result is sorted, and the same however the tensors are divided
/// among the files. Throws InvalidArgument or System, naming the file, unless each is whole and readable.
std::vector<TensorSample> sampleSafetensors(std::vector<std::filesystem::path> const& files);

}  // namespace kvferry::detail::kvcache
