#include "kvferry/memory.hpp"

#include <charconv>

#include "kvferry/detail/fail.hpp"

namespace kvferry {

Memory::Memory(std::string_view text) {
  if (text == "host") return;
  if (text == "cuda") {
    device_ = 0;
    return;
  }
  if (text.starts_with("cuda:")) {
    auto const [end, error] = std::from_chars(text.begin() + 5, text.end(), device_);
    if (error == std::errc{} && end == text.end() && device_ >= 0) return;
  }
  detail::fail(ErrorCode::InvalidArgument, "'{}' is not a kind of memory: use host, cuda or cuda:N",
               detail::printable(text));
}

std::string Memory::toString() const { return isCuda() ? fmt::format("cuda:{}", device_) : "host"; }

}  // namespace kvferry
