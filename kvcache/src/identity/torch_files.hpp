#pragma once

#include <filesystem>
#include <optional>
#include <span>
#include <string>

namespace kvferry::detail::kvcache {

/// A digest of files from torch.save. They are zip archives, whose directories already hold the size and CRC-32 of each
/// tensor's storage. Nothing if they were saved without checksums. Throws InvalidArgument for a file that is no
/// archive.
std::optional<std::string> describeTorchFiles(std::span<std::filesystem::path const> files);

}  // namespace kvferry::detail::kvcache
