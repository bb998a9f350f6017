#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <span>
#include <string>
#include <vector>

namespace kvferry::benchmarks {

/// The numbers behind `--data normal` and `--data FILE`: a run of them for each layer and part. For one thread.
class CacheValues {
 public:
  /// The values in one format of a cache.
  struct Table {
    std::vector<std::uint64_t> words;  ///< Each run in turn.
    std::uint64_t lowBits = 0;         ///< Those of a word that can change and leave every value nearly as it is.
  };

  /// Null for "random". Throws InvalidArgument for a file that is not from benchmarks/dump_cache.py.
  static std::shared_ptr<CacheValues> load(std::string const& data);

  /// `bf16` holds `layers` x `parts` runs of equal length, which is a multiple of 8.
  CacheValues(std::vector<std::uint16_t> bf16, std::size_t layers, std::size_t parts);

  /// Null unless the format is bf16, fp16, fp32 or fp8. It lasts as long as this object.
  Table const* in(std::string const& format);

  /// The run for a layer and part of a model, which may have more of either.
  std::span<std::uint64_t const> run(Table const& table, std::size_t layer, std::size_t part) const;

  std::size_t fingerprint() const;

 private:
  std::vector<std::uint16_t> bf16_;
  std::size_t layers_;
  std::size_t parts_;
  std::map<std::string, Table> tables_;
};

// In cache_dump.cpp.

/// Reads what benchmarks/dump_cache.py writes: a .npy array of [layers, parts, tokens, heads, head size], with bf16 as
/// uint16. Throws InvalidArgument for anything else.
std::shared_ptr<CacheValues> readCacheDump(std::string const& path);

}  // namespace kvferry::benchmarks
