#include "kvferry/detail/check.hpp"

#include "kvferry/detail/fail.hpp"
#include "kvferry/detail/log.hpp"

namespace kvferry::detail {

void failCheck(char const* condition, char const* file, int line) {
  auto const error =
      makeError(ErrorCode::Internal, "a bug in kvferry: {} does not hold at {}:{}", condition, file, line);
  log(LogLevel::Error, "{}", error.what());
  throw Error(error);
}

}  // namespace kvferry::detail
