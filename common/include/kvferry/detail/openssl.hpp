#pragma once

#include <string>
#include <string_view>

namespace kvferry::detail {

/// Why this thread's last OpenSSL call failed, or `otherwise`. It empties the thread's queue of errors.
std::string takeOpenSslReason(std::string_view otherwise = {});

/// Throws System: "cannot <action>: <that reason>".
void requireOpenSsl(bool succeeded, std::string_view action);

}  // namespace kvferry::detail
