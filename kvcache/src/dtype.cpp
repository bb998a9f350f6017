#include <array>
#include <utility>

#include "kvferry/detail/fail.hpp"
#include "kvferry/spec.hpp"

namespace kvferry {
namespace {

/// The first spelling of each type is its name.
constexpr std::array<std::pair<std::string_view, KvDtype>, 12> kSpellings{{
    {"fp32", KvDtype::Fp32},
    {"fp16", KvDtype::Fp16},
    {"bf16", KvDtype::Bf16},
    {"fp8", KvDtype::Fp8},
    {"int8", KvDtype::Int8},
    {"nvfp4", KvDtype::Nvfp4},
    {"float32", KvDtype::Fp32},
    {"float16", KvDtype::Fp16},
    {"half", KvDtype::Fp16},
    {"bfloat16", KvDtype::Bf16},
    {"fp8_e4m3", KvDtype::Fp8},
    {"float8_e4m3fn", KvDtype::Fp8},
}};

}  // namespace

std::string_view toString(KvDtype dtype) noexcept { return kSpellings[static_cast<std::size_t>(dtype)].first; }

KvDtype parseKvDtype(std::string_view name) {
  for (auto const& [spelling, dtype] : kSpellings) {
    if (spelling == name) return dtype;
  }
  detail::fail(ErrorCode::InvalidArgument, "'{}' is not a KV type: use fp32, fp16, bf16, fp8, int8 or nvfp4",
               detail::printable(name));
}

}  // namespace kvferry
