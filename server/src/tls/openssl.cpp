#include "tls/openssl.hpp"

#include <openssl/err.h>
#include <openssl/ssl.h>

#include "kvferry/detail/fail.hpp"

namespace kvferry::server {

void OpenSslFree::operator()(BIO* bio) const { BIO_free(bio); }
void OpenSslFree::operator()(EVP_PKEY* key) const { EVP_PKEY_free(key); }
void OpenSslFree::operator()(SSL* session) const { SSL_free(session); }
void OpenSslFree::operator()(SSL_CTX* context) const { SSL_CTX_free(context); }
void OpenSslFree::operator()(X509* certificate) const { X509_free(certificate); }

std::string takeOpenSslReason() {
  char const* const reason = ERR_reason_error_string(ERR_peek_error());
  ERR_clear_error();
  return reason != nullptr ? reason : "";
}

void requireOpenSsl(bool succeeded) {
  if (!succeeded) detail::fail(ErrorCode::System, "cannot set up HTTPS: {}", takeOpenSslReason());
}

Owned<SSL_CTX> newTlsContext() {
  Owned<SSL_CTX> context(SSL_CTX_new(TLS_method()));
  requireOpenSsl(context && SSL_CTX_set_min_proto_version(context.get(), TLS1_2_VERSION) == 1 &&
                 SSL_CTX_set_cipher_list(context.get(), "ECDHE+AESGCM:ECDHE+CHACHA20") == 1 &&
                 SSL_CTX_set_num_tickets(context.get(), 0) == 1);
  // Connections are kept alive, so resumption would only add state.
  SSL_CTX_set_session_cache_mode(context.get(), SSL_SESS_CACHE_OFF);
  SSL_CTX_set_options(context.get(), SSL_OP_NO_RENEGOTIATION | SSL_OP_NO_TICKET);
  SSL_CTX_set_mode(context.get(), SSL_MODE_ENABLE_PARTIAL_WRITE | SSL_MODE_RELEASE_BUFFERS);
  return context;
}

}  // namespace kvferry::server
