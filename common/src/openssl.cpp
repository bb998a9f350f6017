#include "kvferry/detail/openssl.hpp"

#include <openssl/err.h>

#include "kvferry/detail/fail.hpp"

namespace kvferry::detail {

std::string takeOpenSslReason(std::string_view otherwise) {
  char const* const reason = ERR_reason_error_string(ERR_peek_error());
  ERR_clear_error();
  return std::string(reason != nullptr ? reason : otherwise);
}

void requireOpenSsl(bool succeeded, std::string_view action) {
  if (!succeeded) fail(ErrorCode::System, "cannot {}: {}", action, takeOpenSslReason("OpenSSL gives no reason"));
}

}  // namespace kvferry::detail
