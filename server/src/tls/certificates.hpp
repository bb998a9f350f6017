#pragma once

#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "tls/openssl.hpp"

namespace kvferry::server {

/// Every certificate from an Authority has this name, and no public authority can issue it. A client that reaches a
/// server through address translation verifies this in place of the address.
inline constexpr std::string_view kAnyServerName = "kvferry.invalid";

/// The certificate authority that follows from a shared secret, the same to the byte in every process and release.
/// Its key is an HMAC under the secret, so the bearer token, which is a plain hash, tells nothing about it.
class Authority {
 public:
  explicit Authority(std::string_view secret);

  X509* certificate() const { return certificate_.get(); }
  std::string toPem() const;

  /// A server's certificate for `key`. Each of `hosts` is a numeric address or has passed Address::parse.
  Owned<X509> issue(EVP_PKEY* key, std::span<std::string const> hosts) const;

 private:
  Owned<EVP_PKEY> key_;
  Owned<X509> certificate_;
};

/// From users' PEM files. They throw InvalidArgument, naming the file, unless it holds what is asked for.
std::vector<Owned<X509>> readCertificates(std::string const& path);
Owned<EVP_PKEY> readPrivateKey(std::string const& path);

}  // namespace kvferry::server
