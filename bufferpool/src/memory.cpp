#include "kvferry/memory.hpp"

#include "kvferry/detail/fail.hpp"
#include "kvferry/detail/text.hpp"

namespace kvferry {

Memory::Memory(std::string_view text) {
  if (text == "host") return;
  if (text == "cuda") {
    device_ = 0;
    return;
  }
  if (text.starts_with("cuda:")) {
    device_ = detail::toNumber<int>(text.substr(5)).value_or(-1);
    if (device_ >= 0) return;
  }
  detail::fail(ErrorCode::InvalidArgument, "'{}' is not a kind of memory: use host, cuda or cuda:N",
               detail::printable(text));
}

std::string Memory::toString() const { return isCuda() ? fmt::format("cuda:{}", device_) : "host"; }

}  // namespace kvferry
