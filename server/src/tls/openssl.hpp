#pragma once

#include <openssl/ssl.h>

#include <memory>

#include "kvferry/detail/openssl.hpp"

namespace kvferry::server {

struct OpenSslFree {
  void operator()(BIO* bio) const { BIO_free(bio); }
  void operator()(EVP_PKEY* key) const { EVP_PKEY_free(key); }
  void operator()(SSL* session) const { SSL_free(session); }
  void operator()(SSL_CTX* context) const { SSL_CTX_free(context); }
  void operator()(X509* certificate) const { X509_free(certificate); }
};

template <class Object>
using Owned = std::unique_ptr<Object, OpenSslFree>;

using detail::takeOpenSslReason;

inline void requireOpenSsl(bool succeeded) { detail::requireOpenSsl(succeeded, "set up HTTPS"); }

/// With the protocol versions and modes that both the server and its client use.
Owned<SSL_CTX> newTlsContext();

}  // namespace kvferry::server
