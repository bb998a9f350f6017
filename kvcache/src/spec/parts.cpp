#include "spec/parts.hpp"

#include "kvferry/detail/checked.hpp"
#include "spec/limits.hpp"

namespace kvferry::detail::kvcache {
namespace {

constexpr std::uint64_t kNvfp4ValuesPerScale = 16;

PartSpec makePart(std::string const& name, std::uint64_t heads, Bytes cellBytes, std::string_view format) {
  if (heads == 0 || heads > kMaxHeads) {
    fail(ErrorCode::InvalidArgument, "'{}' would have {} heads: it needs from 1 to {}", name, heads, kMaxHeads);
  }
  if (cellBytes == 0 || cellBytes > kMaxCellBytes) {
    fail(ErrorCode::InvalidArgument, "a head of '{}' would take {} bytes: it needs from 1 to {}", name, cellBytes,
         kMaxCellBytes);
  }
  return {name, static_cast<std::uint32_t>(heads), static_cast<std::uint32_t>(cellBytes), std::string(format)};
}

Bytes bytesOf(KvDtype dtype) {
  if (dtype == KvDtype::Fp32) return 4;
  return dtype == KvDtype::Fp16 || dtype == KvDtype::Bf16 ? 2 : 1;
}

}  // namespace

void addPart(Parts& parts, std::string const& name, std::uint64_t heads, std::uint64_t elements, KvDtype dtype) {
  if (dtype != KvDtype::Nvfp4) {
    parts.push_back(makePart(name, heads, checkedProduct(elements, bytesOf(dtype)), toString(dtype)));
    return;
  }
  if (elements % kNvfp4ValuesPerScale != 0) {
    fail(ErrorCode::InvalidArgument, "nvfp4 needs a head size that is a multiple of {}, but that of '{}' is {}",
         kNvfp4ValuesPerScale, name, elements);
  }
  parts.push_back(makePart(name, heads, elements / 2, toString(dtype)));
  parts.push_back(makePart(name + "_scale", heads, elements / kNvfp4ValuesPerScale, toString(KvDtype::Fp8)));
}

Parts keyValueParts(std::uint64_t heads, std::uint64_t keySize, std::uint64_t valueSize, KvDtype dtype) {
  Parts parts;
  addPart(parts, "k", heads, keySize, dtype);
  addPart(parts, "v", heads, valueSize, dtype);
  return parts;
}

}  // namespace kvferry::detail::kvcache
