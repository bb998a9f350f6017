#pragma once

#include <map>
#include <string>
#include <utility>
#include <vector>

#include "kvferry/detail/server.hpp"
#include "tls/certificates.hpp"

namespace kvferry::server {

/// Chooses the certificate for each connection to the API. For the reactor's thread only.
///
/// A client that names the authority of one of the secrets, as kvferry's own do, gets a certificate from it. Any other
/// gets the operator's or, with none, one from the first secret's authority. A server cannot know all the names that
/// lead to it, so such a certificate is issued for the name that the client asks for and the address that it reached.
class ServerTls {
 public:
  /// Null if the options have neither a secret nor a certificate. Throws InvalidArgument for files that cannot be used.
  static std::shared_ptr<ServerTls> from(detail::ServerOptions const& options);

  explicit ServerTls(detail::ServerOptions const& options);
  ServerTls(ServerTls const&) = delete;
  ServerTls& operator=(ServerTls const&) = delete;

  /// This must outlive the session.
  Owned<SSL> accept() const;

 private:
  void useOperatorsCertificate(std::string const& certificateFile, std::string const& keyFile);
  Authority const* authorityFor(SSL* session) const;
  void chooseCertificate(SSL* session);

  Owned<SSL_CTX> context_;
  bool hasOperatorsCertificate_;
  std::vector<Authority> authorities_;
  Owned<EVP_PKEY> key_;             ///< Of all the certificates issued here. It never leaves this process.
  std::vector<std::string> hosts_;  ///< Those in every one of them.
  std::map<std::pair<Authority const*, std::vector<std::string>>, Owned<X509>> issued_;
};

}  // namespace kvferry::server
