#include "tls/server_tls.hpp"

#include <openssl/ssl.h>

#include "http/hosts.hpp"
#include "kvferry/detail/fail.hpp"
#include "kvferry/detail/log.hpp"
#include "kvferry/detail/socket.hpp"

namespace kvferry::server {
namespace {

/// Clients choose the names, so the store is emptied when it has this many.
constexpr std::size_t kMostIssued = 256;

}  // namespace

std::shared_ptr<ServerTls> ServerTls::from(detail::ServerOptions const& options) {
  if (options.httpCertFile.empty() && !options.httpKeyFile.empty()) {
    detail::fail(ErrorCode::InvalidArgument, "--http-key-file needs --http-cert-file");
  }
  if (options.httpCertFile.empty() && options.transceiver.secrets.empty()) return nullptr;
  return std::make_shared<ServerTls>(options);
}

ServerTls::ServerTls(detail::ServerOptions const& options)
    : context_(newTlsContext()),
      hasOperatorsCertificate_(!options.httpCertFile.empty()),
      key_(EVP_PKEY_Q_keygen(nullptr, nullptr, "ED25519")),
      hosts_(detail::ownHosts(options)) {
  requireOpenSsl(key_ != nullptr);
  for (auto const& secret : options.transceiver.secrets) authorities_.emplace_back(secret);
  if (hasOperatorsCertificate_) {
    useOperatorsCertificate(options.httpCertFile,
                            options.httpKeyFile.empty() ? options.httpCertFile : options.httpKeyFile);
  }
  auto const choose = [](SSL* session, void* self) {
    try {
      static_cast<ServerTls*>(self)->chooseCertificate(session);
      return 1;
    } catch (std::exception const& error) {
      detail::log(detail::LogLevel::Error, "cannot issue a certificate: {}", error.what());
      return 0;
    }
  };
  SSL_CTX_set_cert_cb(context_.get(), choose, this);
}

void ServerTls::useOperatorsCertificate(std::string const& certificateFile, std::string const& keyFile) {
  auto const chain = readCertificates(certificateFile);
  auto const key = readPrivateKey(keyFile);
  bool usable = SSL_CTX_use_cert_and_key(context_.get(), chain.front().get(), key.get(), nullptr, 1) == 1;
  for (auto const& issuer : std::span(chain).subspan(1)) {
    usable = usable && SSL_CTX_add1_chain_cert(context_.get(), issuer.get()) == 1;
  }
  if (!usable) {
    detail::fail(ErrorCode::InvalidArgument, "cannot serve the certificate in '{}' with the key in '{}': {}",
                 detail::printable(certificateFile), detail::printable(keyFile), takeOpenSslReason());
  }
}

Owned<SSL> ServerTls::accept() const {
  Owned<SSL> session(SSL_new(context_.get()));
  requireOpenSsl(session != nullptr);
  SSL_set_accept_state(session.get());
  return session;
}

/// Null for the operator's certificate.
Authority const* ServerTls::authorityFor(SSL* session) const {
  auto const* const trusted = SSL_get0_peer_CA_list(session);
  for (auto const& authority : authorities_) {
    auto const* const name = X509_get_subject_name(authority.certificate());
    for (int i = 0; i < sk_X509_NAME_num(trusted); ++i) {
      if (X509_NAME_cmp(sk_X509_NAME_value(trusted, i), name) == 0) return &authority;
    }
  }
  return hasOperatorsCertificate_ ? nullptr : &authorities_.front();
}

void ServerTls::chooseCertificate(SSL* session) {
  auto const* const authority = authorityFor(session);
  if (authority == nullptr) return;

  auto hosts = hosts_;
  if (auto local = detail::localHostOf(SSL_get_fd(session)); !local.empty()) hosts.push_back(std::move(local));
  if (char const* const asked = SSL_get_servername(session, TLSEXT_NAMETYPE_host_name)) {
    if (auto host = hostIn(asked)) hosts.push_back(std::move(*host));
  }
  if (issued_.size() >= kMostIssued) issued_.clear();
  auto& certificate = issued_[{authority, hosts}];
  if (!certificate) certificate = authority->issue(key_.get(), hosts);
  SSL_certs_clear(session);
  requireOpenSsl(SSL_use_cert_and_key(session, certificate.get(), key_.get(), nullptr, 1) == 1);
}

}  // namespace kvferry::server
