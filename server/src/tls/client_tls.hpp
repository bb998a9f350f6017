#pragma once

#include <optional>
#include <string>
#include <vector>

#include "tls/certificates.hpp"

namespace kvferry::server {

/// Which servers a client believes. Thread-safe.
class ClientTls {
 public:
  struct Trust {
    std::vector<std::string> secrets;
    std::string caFile;
    bool systemAuthorities = false;
  };

  explicit ClientTls(Trust const& trust);

  /// Its handshake fails unless the server's chain ends in a trusted authority.
  Owned<SSL> connect(std::string const& host) const;

  /// After that handshake: whether the certificate is for `host`, or for any server of its authority.
  static bool certifies(SSL* session, std::string const& host);

  /// After that handshake: which of the secrets the server has proved that it knows.
  std::optional<std::size_t> provenSecret(SSL* session) const;

 private:
  Owned<SSL_CTX> context_;
  std::vector<Authority> authorities_;
};

}  // namespace kvferry::server
