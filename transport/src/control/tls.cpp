#include "control/tls.hpp"

#include <openssl/err.h>
#include <openssl/ssl.h>

#include "kvferry/detail/fail.hpp"
#include "kvferry/detail/openssl.hpp"
#include "kvferry/detail/sha256.hpp"

namespace kvferry::detail::transport {
namespace {

constexpr std::string_view kKeyLabel = "kvferry control psk 1";
constexpr std::string_view kExporterLabel = "EXPORTER-kvferry chunks 1";
constexpr char const* kCipherName = "TLS_AES_128_GCM_SHA256";
constexpr std::array<unsigned char, 2> kCipherCode{0x13, 0x01};
constexpr std::size_t kRecordBytes = 16_KiB;

std::string identityOf(unsigned secret) { return fmt::format("kvferry-{}", secret); }

std::string takeReason() { return takeOpenSslReason("the peer ended the TLS session"); }

void require(bool succeeded) { requireOpenSsl(succeeded, "set up TLS"); }

SSL_SESSION* sessionWithKey(SSL* ssl, std::span<std::uint8_t const> key) {
  SSL_SESSION* session = SSL_SESSION_new();
  SSL_CIPHER const* cipher = SSL_CIPHER_find(ssl, kCipherCode.data());
  if (session != nullptr && cipher != nullptr && SSL_SESSION_set1_master_key(session, key.data(), key.size()) == 1 &&
      SSL_SESSION_set_cipher(session, cipher) == 1 && SSL_SESSION_set_protocol_version(session, TLS1_3_VERSION) == 1) {
    return session;
  }
  SSL_SESSION_free(session);
  return nullptr;
}

}  // namespace

TlsContext::TlsContext(std::vector<std::string> const& secrets) : context_(SSL_CTX_new(TLS_method()), SSL_CTX_free) {
  auto* const context = context_.get();
  require(context != nullptr && SSL_CTX_set_min_proto_version(context, TLS1_3_VERSION) == 1 &&
          SSL_CTX_set_max_proto_version(context, TLS1_3_VERSION) == 1 &&
          SSL_CTX_set_ciphersuites(context, kCipherName) == 1 && SSL_CTX_set_num_tickets(context, 0) == 1);
  SSL_CTX_set_session_cache_mode(context, SSL_SESS_CACHE_OFF);
  SSL_CTX_clear_options(context, SSL_OP_ALLOW_NO_DHE_KEX | SSL_OP_ENABLE_MIDDLEBOX_COMPAT);

  for (auto const& secret : secrets) keys_.push_back(hmac(secret, kKeyLabel));
}

struct TlsStream::Callbacks {
  static TlsStream const& of(SSL* ssl) { return *static_cast<TlsStream const*>(SSL_get_app_data(ssl)); }

  static int offerKey(SSL* ssl, EVP_MD const*, unsigned char const** identity, std::size_t* size,
                      SSL_SESSION** session) {
    auto const& stream = of(ssl);
    *identity = reinterpret_cast<unsigned char const*>(stream.identity_.data());
    *size = stream.identity_.size();
    *session = sessionWithKey(ssl, stream.context_.keys_[stream.ours_]);
    return *session != nullptr ? 1 : 0;
  }

  static int findKey(SSL* ssl, unsigned char const* identity, std::size_t size, SSL_SESSION** session) {
    auto const& keys = of(ssl).context_.keys_;
    *session = nullptr;
    for (unsigned i = 0; i < keys.size(); ++i) {
      if (identityOf(i) == std::string_view(reinterpret_cast<char const*>(identity), size)) {
        *session = sessionWithKey(ssl, keys[i]);
      }
    }
    return 1;
  }
};

TlsStream::TlsStream(TlsContext const& context) : context_(context), ssl_(SSL_new(context.context_.get()), SSL_free) {
  require(ssl_ != nullptr);
  SSL_set_bio(ssl_.get(), BIO_new(BIO_s_mem()), BIO_new(BIO_s_mem()));
  require(SSL_get_rbio(ssl_.get()) != nullptr && SSL_get_wbio(ssl_.get()) != nullptr);
  SSL_set_app_data(ssl_.get(), this);
  SSL_set_psk_find_session_callback(ssl_.get(), Callbacks::findKey);
  SSL_set_accept_state(ssl_.get());
}

TlsStream::TlsStream(TlsContext const& context, unsigned ours, unsigned theirs) : TlsStream(context) {
  ours_ = ours;
  identity_ = identityOf(theirs);
  SSL_set_psk_use_session_callback(ssl_.get(), Callbacks::offerKey);
  // No authority is trusted, so an acceptor that answers with a certificate instead of the key is refused.
  SSL_set_verify(ssl_.get(), SSL_VERIFY_PEER, nullptr);
  SSL_set_connect_state(ssl_.get());
}

void TlsStream::feed(ByteQueue& records) {
  if (records.empty()) return;
  require(BIO_write(SSL_get_rbio(ssl_.get()), records.bytes().data(), static_cast<int>(records.size())) > 0);
  records.consume(records.size());
}

bool TlsStream::handshake() {
  ERR_clear_error();
  int const result = SSL_do_handshake(ssl_.get());
  if (result != 1 && SSL_get_error(ssl_.get(), result) == SSL_ERROR_WANT_READ) return false;
  if (result != 1 || SSL_session_reused(ssl_.get()) != 1) {
    fail(ErrorCode::Unauthenticated, "the two sides have no secret in common (TLS: {})", takeReason());
  }
  return true;
}

void TlsStream::decrypt(ByteQueue& plain) {
  ERR_clear_error();
  for (;;) {
    auto const space = plain.space(kRecordBytes);
    std::size_t count = 0;
    if (SSL_read_ex(ssl_.get(), space.data(), space.size(), &count) != 1) break;
    plain.commit(count);
  }
  if (SSL_get_error(ssl_.get(), 0) != SSL_ERROR_WANT_READ) fail(ErrorCode::Protocol, "TLS failed: {}", takeReason());
}

void TlsStream::encrypt(std::span<std::uint8_t const> plain) {
  std::size_t count = 0;
  if (SSL_write_ex(ssl_.get(), plain.data(), plain.size(), &count) != 1) {
    fail(ErrorCode::Protocol, "TLS failed: {}", takeReason());
  }
}

ChunkCipher::Secret TlsStream::chunkSecret() const {
  ChunkCipher::Secret secret{};
  require(SSL_export_keying_material(ssl_.get(), secret.data(), secret.size(), kExporterLabel.data(),
                                     kExporterLabel.size(), nullptr, 0, 0) == 1);
  return secret;
}

void TlsStream::drain(ByteQueue& records) {
  BIO* const output = SSL_get_wbio(ssl_.get());
  if (auto const count = BIO_ctrl_pending(output)) {
    require(BIO_read(output, records.space(count).data(), static_cast<int>(count)) == static_cast<int>(count));
    records.commit(count);
  }
}

}  // namespace kvferry::detail::transport
