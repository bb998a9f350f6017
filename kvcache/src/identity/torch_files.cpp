#include <minizip/unzip.h>

#include <algorithm>
#include <array>
#include <memory>
#include <set>

#include "identity/entries.hpp"
#include "identity/weights.hpp"
#include "kvferry/detail/fail.hpp"

namespace kvferry::detail::kvcache {

std::optional<std::string> describeTorchFiles(std::span<std::filesystem::path const> files) {
  // A set, since tied tensors are stored once within a file, and twice if they fall into two.
  std::set<std::pair<std::uint64_t, std::uint64_t>> storages;
  for (auto const& file : files) {
    std::error_code error;
    std::unique_ptr<void, int (*)(unzFile)> const archive(
        std::filesystem::is_regular_file(file, error) ? unzOpen64(file.c_str()) : nullptr, unzClose);
    int status = archive ? unzGoToFirstFile(archive.get()) : UNZ_BADZIPFILE;
    for (; status == UNZ_OK; status = unzGoToNextFile(archive.get())) {
      unz_file_info64 entry{};
      std::array<char, 1024> name{};
      status = unzGetCurrentFileInfo64(archive.get(), &entry, name.data(), name.size() - 1, nullptr, 0, nullptr, 0);
      if (status != UNZ_OK) break;
      if (std::filesystem::path(name.data()).parent_path().filename() == "data")
        storages.emplace(entry.uncompressed_size, entry.crc);
    }
    if (status != UNZ_END_OF_LIST_OF_FILE) {
      fail(ErrorCode::InvalidArgument, "{} is missing, or is not a whole archive from torch.save",
           printable(file.filename().native()));
    }
  }
  if (std::ranges::all_of(storages, [](auto const& storage) { return storage.second == 0; })) return std::nullopt;
  Sha256 hash;
  for (auto const& [size, checksum] : storages) hash.add(fmt::format("{}:{},", size, checksum));
  return fmt::format("{} ({} storages)", shortDigest(hash.finish()), storages.size());
}

}  // namespace kvferry::detail::kvcache
