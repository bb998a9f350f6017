#pragma once

#include <openssl/types.h>

#include <memory>
#include <string>

namespace kvferry::server {

struct OpenSslFree {
  void operator()(BIO* bio) const;
  void operator()(EVP_PKEY* key) const;
  void operator()(SSL* session) const;
  void operator()(SSL_CTX* context) const;
  void operator()(X509* certificate) const;
};

template <class Object>
using Owned = std::unique_ptr<Object, OpenSslFree>;

/// Why this thread's last OpenSSL call failed. It empties the thread's queue of errors.
std::string takeOpenSslReason();

/// Throws System, with that reason.
void requireOpenSsl(bool succeeded);

/// With the protocol versions and modes that both the server and its client use.
Owned<SSL_CTX> newTlsContext();

}  // namespace kvferry::server
