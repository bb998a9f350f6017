#include <array>
#include <cstdio>
#include <filesystem>
#include <fstream>

#include "harness/cache_values.hpp"
#include "kvferry/detail/fail.hpp"
#include "kvferry/units.hpp"

namespace kvferry::benchmarks {
namespace {

using detail::fail;

constexpr Bytes kLargestDump = 1_GiB;

[[noreturn]] void reject(std::string_view reason) {
  fail(ErrorCode::InvalidArgument, "{}; give random, normal or a file from benchmarks/dump_cache.py", reason);
}

/// A Python dictionary, without its spaces.
std::string readHeader(std::istream& file) {
  constexpr std::string_view kMagic = "\x93NUMPY";
  std::array<char, 10> start{};
  file.read(start.data(), start.size());
  if (!file || std::string_view(start.data(), kMagic.size()) != kMagic) reject("it is not a .npy file");
  auto const byte = [&](std::size_t index) -> std::size_t { return static_cast<unsigned char>(start[index]); };
  if (byte(6) != 1) reject(fmt::format("it has version {} of the .npy format, not 1", byte(6)));
  std::string header(byte(8) + 256 * byte(9), '\0');
  if (!file.read(header.data(), static_cast<std::streamsize>(header.size()))) reject("it is cut short");
  std::erase(header, ' ');
  return header;
}

std::array<Bytes, 5> shapeIn(std::string const& header) {
  std::array<Bytes, 5> shape{};
  auto const at = header.find("'shape':");
  char end = 0;
  if (at != std::string::npos) {
    std::sscanf(header.c_str() + at, "'shape':(%9lu,%9lu,%9lu,%9lu,%9lu%c", &shape[0], &shape[1], &shape[2], &shape[3],
                &shape[4], &end);
  }
  if (end != ')') reject("its shape is not [layers, parts, tokens, heads, head size]");
  Bytes bytes = 2;
  for (auto const length : shape) {
    if (length == 0) reject("it is empty");
    if (length > kLargestDump / bytes) reject(fmt::format("it has more than {}", formatBytes(kLargestDump)));
    bytes *= length;
  }
  return shape;
}

}  // namespace

std::shared_ptr<CacheValues> readCacheDump(std::string const& path) {
  // Every rank reads it, so a pipe would not do.
  if (std::error_code error; !std::filesystem::is_regular_file(path, error)) {
    reject(error ? error.message() : "it is not a regular file");
  }
  std::ifstream file(path, std::ios::binary);
  if (!file) reject(std::generic_category().message(errno));
  auto const header = readHeader(file);
  if (header.find("'descr':'<u2'") == std::string::npos) reject("its values are not bf16 stored as uint16");
  if (header.find("'fortran_order':False") == std::string::npos) reject("it is in Fortran order");
  auto const [layers, parts, tokens, heads, headSize] = shapeIn(header);

  // A run has whole words in every format.
  auto const stored = tokens * heads * headSize;
  auto const kept = stored / 8 * 8;
  if (kept == 0) reject("it has fewer than 8 values for each layer and part");
  std::vector<std::uint16_t> bf16(layers * parts * kept + stored - kept);
  for (Bytes run = 0; run < layers * parts; ++run) {
    file.read(reinterpret_cast<char*>(bf16.data() + run * kept), static_cast<std::streamsize>(2 * stored));
    if (!file) reject("it is cut short");
  }
  if (file.peek() != EOF) reject("it is longer than its shape says");
  bf16.resize(layers * parts * kept);
  return std::make_shared<CacheValues>(std::move(bf16), layers, parts);
}

}  // namespace kvferry::benchmarks
