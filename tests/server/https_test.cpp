#include <fmt/core.h>
#include <poll.h>

#include <atomic>
#include <csignal>
#include <future>
#include <map>

#include "kvferry/client.hpp"
#include "kvferry/detail/server.hpp"
#include "kvferry/detail/socket.hpp"
#include "server/private_network.hpp"
#include "server/serve.hpp"

namespace kvferry::test {
namespace {

using namespace std::chrono_literals;

constexpr char const* kOldSecret = "0123456789abcdef";
constexpr char const* kNewSecret = "the secret that replaces it";

Words withSecret(std::string const& secret) { return {"KVFERRY_SECRET=" + secret}; }

Finished runKvferry(Words const& arguments, Words const& variables = {}) {
  return Finished(Words{programFolder() / "kvferry"} + arguments, variables);
}

std::string printedCertificate(std::string const& secrets) {
  return runKvferry({"certificate"}, withSecret(secrets)).out;
}

std::string outer(Serve const& server) { return fmt::format("{}:{}", kOuterIpv4, server.port); }

/// Its output is the body, and then the status.
Finished curl(Words const& arguments) {
  return Finished(Words{"curl", "-sS", "--noproxy", "*", "--max-time", "25", "-w", "%{http_code}", "-H",
                        "Authorization: Bearer " + detail::bearerToken(kOldSecret)} +
                  arguments);
}

constexpr int kCurlCannotVerify = 60;

/// A certificate for `names` from the openssl program, and its key.
struct OperatorsFiles {
  explicit OperatorsFiles(std::string const& names) {
    Finished const made({"openssl", "req", "-x509", "-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-nodes",
                         "-subj", "/CN=operator", "-addext", "subjectAltName=" + names, "-keyout", key.path(), "-out",
                         certificate.path()});
    EXPECT_EQ(made.exitCode, 0) << made.err;
  }

  Words flags() const { return {"--http-cert-file", certificate.path(), "--http-key-file", key.path()}; }

  ScratchFile certificate;
  ScratchFile key;
};

class Https : public InPrivateNetwork {
 protected:
  Words const everywhere{"--http", "0.0.0.0:0"};
};

TEST(Certificate, FollowsFromTheSecretAloneAndNeverChanges) {
  // Users keep this in files. Its public key is also what Python's hmac and `openssl pkey` derive from the secret.
  EXPECT_EQ(printedCertificate(kOldSecret), R"(-----BEGIN CERTIFICATE-----
MIIBUDCCAQKgAwIBAgIBATAFBgMrZXAwLTErMCkGA1UEAwwia3ZmZXJyeSBhdXRo
b3JpdHkgYzMxNDU0NWE2ODIwZDcwMjAgFw03MDAxMDEwMDAwMDBaGA85OTk5MTIz
MTIzNTk1OVowLTErMCkGA1UEAwwia3ZmZXJyeSBhdXRob3JpdHkgYzMxNDU0NWE2
ODIwZDcwMjAqMAUGAytlcAMhAMMUVFpoINcCecUd+QCDs1NbtBFOEwZBfjXgA7gI
mYCco0UwQzASBgNVHRMBAf8ECDAGAQH/AgEAMA4GA1UdDwEB/wQEAwICBDAdBgNV
HQ4EFgQUS5C1p/7isvX+3N/S/KGxYXmHWkswBQYDK2VwA0EA0tdbaP3uzDCyUSxz
CR+VyeMDDAq8nBb0s9zwmuDYWjxEJ4TvZpJdUrNQQRbnjSObTI41O3i75bb+OZcX
1KRjAw==
-----END CERTIFICATE-----
)");
  ScratchFile const both(fmt::format("{}\r\n{}\r\n", kOldSecret, kNewSecret));
  EXPECT_EQ(runKvferry({"certificate", "--secret-file", both.path()}).out,
            printedCertificate(kOldSecret) + printedCertificate(kNewSecret));
  auto const without = runKvferry({"certificate"});
  EXPECT_EQ(without.exitCode, 2);
  EXPECT_TRUE(mentions(without.err, "KVFERRY_SECRET"));
}

TEST_F(Https, PlainCallersBeyondLoopbackGetOnlyTheProbes) {
  Serve const server(everywhere, withSecret(kOldSecret));
  for (auto const* route : {"/v1/status", "/metrics", "/nowhere"}) {
    auto const refused = curl({"http://" + outer(server) + route, "-H", "Host: localhost"}).out;
    EXPECT_TRUE(refused.ends_with("426")) << refused;
    EXPECT_TRUE(mentions(refused, "kvferry certificate"));
  }
  EXPECT_EQ(curl({"http://" + outer(server) + "/healthz"}).out, "ok\n200");
  EXPECT_EQ(curl({"http://" + outer(server) + "/readyz"}).out, "ok\n200");
  EXPECT_TRUE(curl({fmt::format("http://127.0.0.1:{}/v1/status", server.port)}).out.ends_with("200"));

  Serve const proxied(everywhere + Words{"--allow-plain-http"}, withSecret(kOldSecret));
  EXPECT_TRUE(curl({"http://" + outer(proxied) + "/v1/status"}).out.ends_with("200"));
}

TEST_F(Https, CurlVerifiesTheServerByAnyNameOrAddressThatLeadsToIt) {
  Serve const server(everywhere + Words{"--http-names", "198.51.100.7"}, withSecret(kOldSecret));
  ScratchFile const trusted(printedCertificate(kOldSecret));
  auto const as = [&](std::string const& host, ScratchFile const& authority) {
    return curl({"--cacert", authority.path(), "--connect-to", "::" + outer(server), "https://" + host + "/metrics"});
  };
  for (auto const* host : {kOuterIpv4, "127.0.0.1", "localhost", "context-0.cluster.test", "198.51.100.7"}) {
    auto const scraped = as(host, trusted);
    EXPECT_TRUE(scraped.out.ends_with("200")) << host << ": " << scraped.err;
  }
  EXPECT_EQ(as("198.51.100.8", trusted).exitCode, kCurlCannotVerify);
  EXPECT_EQ(as(kOuterIpv4, ScratchFile(printedCertificate(kNewSecret))).exitCode, kCurlCannotVerify);
}

TEST_F(Https, ADualStackServerTellsLoopbackFromBeyondInBothFamilies) {
  if (!addIpv6()) GTEST_SKIP() << "it needs IPv6";
  Serve const server({"--http", "[::]:0"}, withSecret(kOldSecret));
  ScratchFile const trusted(printedCertificate(kOldSecret));
  for (auto const& [host, plainStatus] : std::map<std::string, std::string>{
           {"127.0.0.1", "200"}, {"[::1]", "200"}, {kOuterIpv4, "426"}, {fmt::format("[{}]", kOuterIpv6), "426"}}) {
    auto const address = fmt::format("{}:{}", host, server.port);
    EXPECT_TRUE(curl({"http://" + address + "/metrics"}).out.ends_with(plainStatus)) << host;
    EXPECT_TRUE(curl({"--cacert", trusted.path(), "https://" + address + "/metrics"}).out.ends_with("200")) << host;
    EXPECT_EQ(Client(address, {.secret = kOldSecret}).request("GET", "/readyz"), "ok\n");
  }
}

TEST_F(Https, TheClientNeedsOnlyTheSecretWhateverTheScheme) {
  Serve server(everywhere + Words{"--cache-size", "64MiB"}, withSecret(kOldSecret));
  auto const bytes = shardOf(1, 20'000);
  for (std::string const scheme : {"", "http://", "https://"}) {
    Client client(scheme + outer(server), {.secret = kOldSecret});
    auto const id = client.allocate(20'000).id;
    EXPECT_TRUE(throws(ErrorCode::InvalidArgument, {"bytes"}, [&] { client.put(id, std::vector<std::byte>(30_MiB)); }));
    client.put(id, std::as_bytes(std::span(bytes)));
    auto const back = client.get(id);
    EXPECT_TRUE(std::string_view(reinterpret_cast<char const*>(back.data()), back.size()) == bytes);
    client.remove(id);
  }

  std::atomic<bool> told = false;
  Client engine(outer(server), {.secret = kOldSecret});
  engine.attach();
  engine.allocate(10);
  engine.detach();
  EXPECT_TRUE(eventually([&] { return json::parse(engine.request("GET", "/v1/status"))["sequences"] == 0; }));
  engine.attach([&] { told = true; });
  EXPECT_EQ(server.stop(SIGTERM), 0);
  EXPECT_TRUE(eventually([&] { return told.load(); }));
}

TEST_F(Https, AWaiterThatHangsUpFreesItsPlace) {
  Serve const server(everywhere + Words{"--max-requests", "1"}, withSecret(kOldSecret));
  Client client(outer(server), {.secret = kOldSecret});
  auto const id = client.allocate(1).id;
  auto const waited = curl({"-k", "--max-time", "1", "https://" + outer(server) + "/v1/sequences/" + id + "?wait=1h"});
  EXPECT_TRUE(mentions(waited.err, "imed out"));
  EXPECT_TRUE(eventually([&] { return curl({"-k", "https://" + outer(server) + "/metrics"}).out.ends_with("200"); }));
}

TEST_F(Https, AStalledHandshakeOrRequestEnds) {
  Serve const server(everywhere + Words{"--http-timeout", "1s"}, withSecret(kOldSecret));
  RawSocket halfHello(server.port, std::string("\x16\x03\x01\x02\x00\x01", 6));
  auto const stalled = curl({"-k", "-H", "Content-Length: 9", "-d", "{", "https://" + outer(server) + "/v1/sequences"});
  EXPECT_TRUE(stalled.out.ends_with("408")) << stalled.err;
  EXPECT_EQ(halfHello.read(), "");
}

TEST_F(Https, AClientWithOnlyTheTokenNeedsTheCertificateAndCannotPoseAsAServer) {
  Serve const server(everywhere, withSecret(kOldSecret));
  auto const token = detail::bearerToken(kOldSecret);
  ScratchFile const trusted(printedCertificate(kOldSecret));
  EXPECT_TRUE(throws(ErrorCode::Unauthenticated, {"cannot verify", "kvferry certificate"},
                     [&] { Client(outer(server), {.token = token}).descriptor(); }));
  EXPECT_EQ(Client(outer(server), {.token = token, .caFile = trusted.path()}).allocate(1).tokens, 1U);

  Serve const impostor(everywhere, withSecret(token));
  for (auto const& options :
       {ClientOptions{.secret = kOldSecret}, ClientOptions{.token = token, .caFile = trusted.path()}}) {
    EXPECT_TRUE(
        throws(ErrorCode::Unauthenticated, {"cannot verify"}, [&] { Client(outer(impostor), options).descriptor(); }));
  }
}

TEST_F(Https, EverySecretOfARotationWorks) {
  auto const both = fmt::format("{}\n{}", kOldSecret, kNewSecret);
  Serve const rotating(everywhere, withSecret(both));
  Serve const rotated(everywhere, withSecret(kNewSecret));
  ScratchFile const bundle(printedCertificate(both));
  for (std::string const secret : {kOldSecret, kNewSecret}) {
    EXPECT_EQ(Client(outer(rotating), {.secret = secret}).allocate(1).tokens, 1U);
    ScratchFile const trusted(printedCertificate(secret));
    EXPECT_NO_THROW(
        Client(outer(rotating), {.token = detail::bearerToken(secret), .caFile = trusted.path()}).descriptor());
  }
  for (auto const* server : {&rotating, &rotated}) {
    EXPECT_EQ(runKvferry({"status", outer(*server)}, withSecret(both)).exitCode, 0);
    EXPECT_EQ(curl({"--cacert", bundle.path(), "https://" + outer(*server) + "/readyz"}).out, "ok\n200");
  }
  EXPECT_TRUE(throws(ErrorCode::Unauthenticated, {"cannot verify"},
                     [&] { Client(outer(rotated), {.secret = kOldSecret}).descriptor(); }));
}

/// Answers one connection with `reply`, and gives what it was sent first.
std::future<std::string> overhear(detail::Listener const& listener, std::string const& reply) {
  return std::async(std::launch::async, [&listener, reply] {
    detail::awaitSocket(listener.fd(), POLLIN, 25s);
    auto const socket = listener.accept().socket;
    detail::awaitSocket(socket.get(), POLLIN, 25s);
    std::string heard(16_KiB, '\0');
    heard.resize(static_cast<std::size_t>(std::max<ssize_t>(::recv(socket.get(), heard.data(), heard.size(), 0), 0)));
    ::send(socket.get(), reply.data(), reply.size(), MSG_NOSIGNAL);
    return heard;
  });
}

TEST_F(Https, TheClientCannotBeTalkedIntoPlainHttp) {
  detail::Listener const plain({kOuterIpv4}, true);
  for (auto const& options :
       {ClientOptions{}, ClientOptions{.secret = kOldSecret}, ClientOptions{.token = "a-token"}}) {
    auto heard = overhear(plain, "HTTP/1.1 400 Use plain HTTP\r\nContent-Length: 0\r\n\r\n");
    EXPECT_TRUE(throws(ErrorCode::Protocol, {"does not answer in HTTPS", "KVFERRY_INSECURE"},
                       [&] { Client("http://" + plain.address().toString(), options).put("s", {}); }));
    auto const bytes = heard.get();
    EXPECT_TRUE(bytes.starts_with("\x16\x03"));
    EXPECT_FALSE(mentions(bytes, "/v1/"));
    EXPECT_FALSE(plain.accept().socket);
  }
}

TEST_F(Https, AServerWithNoSecretIsReachedOnlyByAClientThatIsToldSo) {
  Serve const server(everywhere + Words{"--insecure"});
  EXPECT_TRUE(throws(ErrorCode::Protocol, {"KVFERRY_INSECURE"}, [&] { Client(outer(server)).descriptor(); }));
  EXPECT_EQ(Client(outer(server), {.insecure = true}).allocate(1).tokens, 1U);
  EXPECT_EQ(runKvferry({"status", outer(server)}).exitCode, 1);
  EXPECT_EQ(runKvferry({"status", outer(server), "--insecure"}).exitCode, 0);
  EXPECT_EQ(runKvferry({"status", outer(server)}, {"KVFERRY_INSECURE=true"}).exitCode, 0);
}

TEST_F(Https, ReplayDrivesServersWithNoSecretOnlyIfItIsToldSo) {
  Serve const context(everywhere + Words{"--insecure"});
  Serve const generation(everywhere + Words{"--insecure"});
  ScratchFile const trace("ContextTokens\n40\n");
  Words const replay{"replay",
                     trace.path(),
                     "--context-server",
                     "http://" + outer(context),
                     "--generation-server",
                     "http://" + outer(generation)};
  EXPECT_TRUE(mentions(runKvferry(replay).err, "does not answer in HTTPS"));
  for (auto const& told : {runKvferry(replay + Words{"--insecure"}), runKvferry(replay, {"KVFERRY_INSECURE=true"})}) {
    EXPECT_EQ(told.exitCode, 0) << told.err;
  }
  EXPECT_EQ(generation.metric(R"(transfers_succeeded_total{kind="fetch"})"), 2);
}

TEST_F(Https, APlainClientChangesToHttpsWhenTheServerAsks) {
  Serve const server(everywhere, withSecret(kOldSecret));
  Client client(outer(server), {.secret = kOldSecret, .insecure = true});
  EXPECT_EQ(client.allocate(1).tokens, 1U);
  EXPECT_EQ(json::parse(client.request("GET", "/v1/status"))["sequences"], 1);
}

TEST_F(Https, TheOperatorsCertificateIsServedAndItsNamesAreChecked) {
  OperatorsFiles const files(fmt::format("IP:{},DNS:localhost", kOuterIpv4));
  Serve const server(everywhere + files.flags(), withSecret(kOldSecret));
  EXPECT_TRUE(
      curl({"--cacert", files.certificate.path(), "https://" + outer(server) + "/metrics"}).out.ends_with("200"));
  EXPECT_EQ(Client(outer(server), {.secret = kOldSecret}).allocate(1).tokens, 1U);

  ClientOptions const options{.token = detail::bearerToken(kOldSecret), .caFile = files.certificate.path()};
  EXPECT_EQ(Client(outer(server), options).allocate(1).tokens, 1U);
  EXPECT_EQ(Client(fmt::format("https://localhost:{}", server.port), options).allocate(1).tokens, 1U);
  EXPECT_TRUE(throws(ErrorCode::Unauthenticated, {"another host"},
                     [&] { Client(fmt::format("https://127.0.0.1:{}", server.port), options).descriptor(); }));

  // The system's authorities count only for a URL that says https.
  ScratchFile const token(options.token);
  Words const system{"SSL_CERT_FILE=" + files.certificate.path()};
  EXPECT_EQ(runKvferry({"status", "https://" + outer(server), "--token-file", token.path()}, system).exitCode, 0);
  EXPECT_EQ(runKvferry({"status", outer(server), "--token-file", token.path()}, system).exitCode, 1);
}

TEST(Certificate, FilesThatCannotBeUsedAreNamed) {
  OperatorsFiles const files("DNS:localhost");
  OperatorsFiles const other("DNS:localhost");
  auto const& certificate = files.certificate.path();
  Words const small{fmt::format("KVFERRY_MODEL={}", kModel), "KVFERRY_CACHE_SIZE=1MiB"};
  EXPECT_TRUE(refusesToStart({"--http-key-file", files.key.path()}, 2, "--http-cert-file", small));
  EXPECT_TRUE(refusesToStart({"--http-cert-file", certificate}, 2, "no private key", small));
  EXPECT_TRUE(refusesToStart({"--http-cert-file", files.key.path()}, 2, "no certificate", small));
  EXPECT_TRUE(
      refusesToStart({"--http-cert-file", certificate, "--http-key-file", other.key.path()}, 2, "mismatch", small));
  ScratchFile const cut(files.certificate.read() + other.certificate.read().substr(0, 200));
  EXPECT_TRUE(refusesToStart({"--http-cert-file", cut.path()}, 2, "certificate 2 of", small));

  // Both in one file, as Windows would save it.
  std::string saved = "\xFF\xFE";
  for (char const c : files.key.read() + files.certificate.read()) {
    if (c == '\n') saved += {'\r', '\0'};
    saved += {c, '\0'};
  }
  ScratchFile const joinedFile(saved);
  Serve const server({"--http-cert-file", joinedFile.path()});
  EXPECT_NO_THROW(Client(fmt::format("https://localhost:{}", server.port), {.caFile = joinedFile.path()}).descriptor());
}

TEST_F(Https, StatusAndReplayReachServersBeyondLoopback) {
  Serve const context(everywhere, withSecret(kOldSecret));
  Serve const generation(everywhere, withSecret(kOldSecret));
  ScratchFile const trace(R"({"timestamp": 0, "input_length": 100, "output_length": 1})"
                          "\n");
  for (auto const* attach : {"--attach=true", "--attach=false"}) {
    auto const replayed = runKvferry({"replay", trace.path(), attach, "--context-server", "http://" + outer(context),
                                      "--generation-server", outer(generation)},
                                     withSecret(kOldSecret));
    EXPECT_EQ(replayed.exitCode, 0) << replayed.err;
  }

  ScratchFile const token(detail::bearerToken(kOldSecret));
  ScratchFile const trusted(printedCertificate(kOldSecret));
  Words const status{"status", outer(generation), "--json", "--token-file", token.path()};
  EXPECT_EQ(runKvferry(status + Words{"--ca-file", trusted.path()}).parsed()["fetches"]["bytes"], 2 * 51200);
  EXPECT_EQ(runKvferry(status, {"KVFERRY_CA_FILE=" + trusted.path()}).exitCode, 0);
  EXPECT_TRUE(mentions(runKvferry(status).err, "cannot verify"));
}

TEST(Access, AServerWithNoSecretRefusesAForeignHost) {
  Serve const server({"--http-names", "Cache.Test, other.test", "--advertise", "advertised.test"});
  auto const with = [&](std::string const& host, std::string const& route = "/v1/holders") {
    return sendRaw(server, fmt::format("GET {} HTTP/1.1\r\nHost: {}\r\nConnection: close\r\n\r\n", route, host));
  };
  for (auto const* host : {"pages.example", "pages.example:8400", "localhost.pages.example", "127.0.0.1.pages.example",
                           "localhost@pages.example", "localhost, pages.example"}) {
    EXPECT_TRUE(with(host).is(403, "unauthenticated", "--http-names")) << host;
  }
  for (auto const* host : {"localhost", "LOCALHOST:8400", "127.0.0.1:8400", "[::1]:8400", "192.0.2.9", "cache.test",
                           "other.test:1", "advertised.test"}) {
    EXPECT_EQ(with(host).status, 200) << host;
  }
  EXPECT_EQ(with("pages.example", "/healthz").status, 200);
}

}  // namespace
}  // namespace kvferry::test
