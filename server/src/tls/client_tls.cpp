#include "tls/client_tls.hpp"

#include <openssl/ssl.h>
#include <openssl/x509v3.h>

#include "http/hosts.hpp"

namespace kvferry::server {
namespace {

/// The handshake names the trusted authorities, so that a server with several secrets answers for the right one. A
/// file with more than these is a general bundle, whose names would not fit.
constexpr std::size_t kMostNamedAuthorities = 8;

}  // namespace

ClientTls::ClientTls(Trust const& trust) : context_(newTlsContext()) {
  auto* const context = context_.get();
  auto const believe = [&](X509* certificate, bool named) {
    requireOpenSsl(X509_STORE_add_cert(SSL_CTX_get_cert_store(context), certificate) == 1 &&
                   (!named || SSL_CTX_add1_to_CA_list(context, certificate) == 1));
  };
  for (auto const& secret : trust.secrets) believe(authorities_.emplace_back(secret).certificate(), true);
  if (!trust.caFile.empty()) {
    auto const certificates = readCertificates(trust.caFile);
    for (auto const& each : certificates) believe(each.get(), certificates.size() <= kMostNamedAuthorities);
  }
  if (trust.systemAuthorities) requireOpenSsl(SSL_CTX_set_default_verify_paths(context) == 1);
  // As with curl, the file may hold an intermediate authority or the server's own certificate.
  requireOpenSsl(X509_VERIFY_PARAM_set_flags(SSL_CTX_get0_param(context), X509_V_FLAG_PARTIAL_CHAIN) == 1);
  SSL_CTX_set_verify(context, SSL_VERIFY_PEER, nullptr);
}

Owned<SSL> ClientTls::connect(std::string const& host) const {
  Owned<SSL> session(SSL_new(context_.get()));
  requireOpenSsl(session && (isNumericHost(host) || SSL_set_tlsext_host_name(session.get(), host.c_str()) == 1));
  SSL_set_connect_state(session.get());
  return session;
}

bool ClientTls::certifies(SSL* session, std::string const& host) {
  auto* const certificate = SSL_get0_peer_certificate(session);
  if (certificate == nullptr) return false;
  auto const names = [&](std::string_view name, unsigned flags) {
    return X509_check_host(certificate, name.data(), name.size(), flags | X509_CHECK_FLAG_NEVER_CHECK_SUBJECT,
                           nullptr) == 1;
  };
  if (names(kAnyServerName, X509_CHECK_FLAG_NO_WILDCARDS)) return true;
  if (isNumericHost(host)) return X509_check_ip_asc(certificate, host.substr(0, host.find('%')).c_str(), 0) == 1;
  // To OpenSSL a leading dot would mean any name below.
  return !host.starts_with('.') && names(host, X509_CHECK_FLAG_NO_PARTIAL_WILDCARDS);
}

std::optional<std::size_t> ClientTls::provenSecret(SSL* session) const {
  auto const* const chain = SSL_get0_verified_chain(session);
  auto const* const root = sk_X509_value(chain, sk_X509_num(chain) - 1);
  for (std::size_t i = 0; root != nullptr && i < authorities_.size(); ++i) {
    if (X509_cmp(root, authorities_[i].certificate()) == 0) return i;
  }
  return std::nullopt;
}

}  // namespace kvferry::server
