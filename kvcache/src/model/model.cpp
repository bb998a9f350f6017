#include "kvferry/detail/fail.hpp"
#include "kvferry/spec.hpp"
#include "model/geometry.hpp"

namespace kvferry {

CacheSpec CacheSpec::fromModel(std::string_view model, std::optional<KvDtype> dtype) {
  if (model == "llama-3.1-8b") {
    return detail::specFromGeometry("layers=32,kv_heads=8,head_size=128,name=llama-L32-H4096-V128256", dtype);
  }
  if (model.find('=') != std::string_view::npos) return detail::specFromGeometry(model, dtype);
  detail::fail(ErrorCode::InvalidArgument, "'{}' is not a known model", detail::printable(model));
}

}  // namespace kvferry
