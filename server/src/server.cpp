#include "kvferry/detail/server.hpp"

#include <unistd.h>

#include <array>
#include <climits>
#include <set>

#include "api/api.hpp"
#include "api/views.hpp"
#include "http/hosts.hpp"
#include "http/http_server.hpp"
#include "kvferry/detail/control.hpp"
#include "kvferry/detail/log.hpp"
#include "tls/server_tls.hpp"

namespace kvferry::detail {
namespace {

constexpr Duration kDrainPoll = std::chrono::milliseconds(10);

/// After the drain, how long the last answers may take to leave, and attached clients to unmap.
constexpr Duration kFarewell = std::chrono::seconds(1);

ServerOptions withSecrets(ServerOptions options) {
  auto& secrets = options.transceiver.secrets;
  if (secrets.empty()) secrets = secretsFromEnvironment();
  checkSecrets(secrets);
  return options;
}

}  // namespace

bool requiresHttps(ServerOptions const& options) {
  return !options.allowPlainHttp && (!options.transceiver.secrets.empty() || !options.httpCertFile.empty());
}

std::vector<std::string> ownHosts(ServerOptions const& options) {
  std::array<char, HOST_NAME_MAX + 1> machine{};
  ::gethostname(machine.data(), machine.size() - 1);
  auto addresses = options.httpNames;
  addresses.insert(addresses.end(), {"localhost", "127.0.0.1", "::1", machine.data(), options.http,
                                     options.transceiver.listen, options.transceiver.advertise});
  std::set<std::string> hosts;
  for (auto const& address : addresses) {
    if (auto const host = server::hostIn(address); host && !isWildcard(*host)) hosts.insert(*host);
  }
  return {hosts.begin(), hosts.end()};
}

class Server::Impl {
 public:
  explicit Impl(ServerOptions given)
      : options(withSecrets(std::move(given))),
        listener(Address::parse(options.http), options.transceiver.insecure || !options.transceiver.secrets.empty()),
        tls(server::ServerTls::from(options)),
        service(reactor, options),
        copier(reactor, service.cache().layout()),
        api(reactor, service, copier),
        http(reactor, listener,
             {options.httpTimeout, options.maxRequests, tls, [this](auto const& exchange) { api.handle(exchange); },
              server::describeError}) {}

  void run(int stopFd) {
    step_ = reactor.watch(stopFd, [this] { drain(); });
    reactor.run();
  }

  ServerOptions options;

  // Before the pool, so that a port in use or a bad certificate is reported at once.
  Listener listener;
  std::shared_ptr<server::ServerTls> tls;

  server::Reactor reactor;
  server::Service service;
  server::PieceCopier copier;
  server::Api api;
  server::HttpServer http;

 private:
  void drain() {
    log(LogLevel::Info, "draining, for at most {}", formatDuration(options.drainTimeout));
    service.beginDrain();
    await([this] { return service.quiet(); }, deadlineAfter(Clock::now(), options.drainTimeout), [this] { close(); });
  }

  void close() {
    if (!service.quiet()) log(LogLevel::Warning, "the drain timed out: ending what is still in flight");
    service.close();
    await([this] { return http.requestsInFlight() == 0; }, Clock::now() + kFarewell, [this] { reactor.stop(); });
  }

  void await(std::function<bool()> const& condition, TimePoint deadline, server::Task const& then) {
    step_ = reactor.after(kDrainPoll, [this, condition, deadline, then] {
      condition() || Clock::now() >= deadline ? then() : await(condition, deadline, then);
    });
  }

  server::Subscription step_;
};

Server::Server(ServerOptions options) : impl_(std::make_unique<Impl>(std::move(options))) {}
Server::~Server() = default;

std::string Server::httpAddress() const { return impl_->listener.address().toString(); }
std::string Server::listenAddress() const { return impl_->service.transceiver().listenAddress(); }
Descriptor Server::descriptor() const { return impl_->service.transceiver().descriptor(); }
CacheCapacity Server::capacity() const { return impl_->service.cache().capacity(); }
void Server::run(int stopFd) { impl_->run(stopFd); }

}  // namespace kvferry::detail
