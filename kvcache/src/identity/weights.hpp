#pragma once

#include <filesystem>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "kvferry/detail/identity.hpp"
#include "kvferry/detail/sha256.hpp"

namespace kvferry::detail::kvcache {

/// Adds an entry for each whole checkpoint in the folder, and logs why any other is left out.
void addWeights(ModelIdentity& identity, std::filesystem::path const& folder);

// In safetensors.cpp.

struct TensorSample {
  std::string name;
  Sha256::Value digest{};  ///< Of its type, its shape and a sample of its bytes.

  friend auto operator<=>(TensorSample const&, TensorSample const&) = default;
};

/// Samples every tensor of a checkpoint's files. The result is sorted, and the same however the tensors are divided
/// among the files. Throws InvalidArgument or System, naming the file, unless each is whole and readable.
std::vector<TensorSample> sampleSafetensors(std::vector<std::filesystem::path> const& files);

// In torch_files.cpp.

/// A digest of files from torch.save. They are zip archives, whose directories already hold the size and CRC-32 of each
/// tensor's storage. Nothing if they were saved without checksums. Throws InvalidArgument for a file that is no
/// archive.
std::optional<std::string> describeTorchFiles(std::span<std::filesystem::path const> files);

}  // namespace kvferry::detail::kvcache
