#pragma once

#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "kvferry/kv_cache_manager.hpp"
#include "kvferry/ticket.hpp"
#include "kvferry/transceiver_options.hpp"

namespace kvferry::detail {

/// A context server refuses to fetch, and a generation server to offer. Either serves and fetches prefixes.
enum class Role { Context, Generation, Both };

/// "context", "generation" or "both". Parsing throws InvalidArgument.
std::string_view toString(Role role) noexcept;
Role parseRole(std::string_view name);

/// Where a fleet's servers tell each other which prefixes they hold.
struct DirectoryOptions {
  std::string url;  ///< redis://[USER:PASSWORD@]HOST[:PORT][/DB], or rediss:// for TLS. Empty for no directory.
  std::string passwordFile;
  std::string caFile;    ///< In place of the system's authorities.
  std::string certFile;  ///< This client's certificate and key.
  std::string node;      ///< A name that the ranks of this node share, and no other node has.
};

struct ServerOptions {
  Role role = Role::Both;
  CacheSpec spec;
  KvCacheOptions cache;

  /// Its secrets, and `insecure`, also govern the HTTP API.
  TransceiverOptions transceiver;

  DirectoryOptions directory;

  std::string http = "127.0.0.1:0";
  std::vector<std::string> httpNames;  ///< More names and addresses that lead to the API.

  /// The operator's certificate with its chain, and its key, as PEM files. With no key file, the first holds both.
  std::string httpCertFile;
  std::string httpKeyFile;
  bool allowPlainHttp = false;  ///< Beyond loopback, although there is a secret or a certificate.

  Duration httpTimeout = std::chrono::seconds(10);  ///< For a request's header, and for each piece of a body.
  std::size_t maxRequests = 4096;                   ///< In flight at once, attachments included.
  std::size_t maxSequences = 65536;
  Duration sequenceTtl = std::chrono::minutes(5);
  Duration drainTimeout = std::chrono::seconds(25);
};

/// Whether callers beyond loopback must use HTTPS.
bool requiresHttps(ServerOptions const& options);

/// The names and addresses that are known to lead to the API, in lower case.
std::vector<std::string> ownHosts(ServerOptions const& options);

/// One rank's pool and transceiver behind the HTTP API.
class Server {
 public:
  /// Listens and allocates.
  explicit Server(ServerOptions options);
  ~Server();

  /// The HOST:PORT that was bound.
  std::string httpAddress() const;
  std::string listenAddress() const;
  Descriptor descriptor() const;
  CacheCapacity capacity() const;

  /// Serves on this thread until `stopFd` is readable, and then drains.
  void run(int stopFd);

 private:
  class Impl;
  std::unique_ptr<Impl> impl_;
};

/// What an HTTP client shows in place of the secret, which it cannot be turned back into.
std::string bearerToken(std::string_view secret);

/// In PEM form, the authority that HTTPS clients of a server with this secret trust. It is no secret itself.
std::string authorityCertificate(std::string_view secret);

}  // namespace kvferry::detail
