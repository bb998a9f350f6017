#include "tls/openssl.hpp"

namespace kvferry::server {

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
