#include <fmt/ranges.h>
#include <sys/resource.h>

#include <algorithm>
#include <csignal>
#include <cstdio>

#include "cli/model_options.hpp"
#include "commands.hpp"
#include "kvferry/detail/control.hpp"
#include "kvferry/detail/fail.hpp"
#include "kvferry/detail/host_network.hpp"
#include "kvferry/detail/log.hpp"
#include "kvferry/detail/system.hpp"
#include "kvferry/detail/text.hpp"
#include "serve/placement.hpp"
#include "serve/settings.hpp"

namespace kvferry::tools {
namespace {

using detail::fail;
using detail::LogLevel;

constexpr Bytes kDefaultCacheSize = 1_GiB;

struct ServeArguments {
  std::string config;
  ModelOptions model;
  std::optional<std::string> revision;
  std::optional<Rank> rank;
  std::optional<Bytes> cacheSize;
  std::optional<double> cacheFraction;
  std::optional<Tokens> cacheTokens;
  std::string secretFile;
  LogLevel logLevel = LogLevel::Info;
  detail::ServerOptions server{.transceiver = {.listen = "127.0.0.1:7400"}, .http = "127.0.0.1:8400"};
};

/// A budget holds staging too, as it does for `kvferry size`. One too small for the usual staging gets less of it.
void sizeCache(ServeArguments const& arguments, detail::ServerOptions& options) {
  if (arguments.cacheSize.has_value() + arguments.cacheFraction.has_value() + arguments.cacheTokens.has_value() > 1) {
    fail(ErrorCode::InvalidArgument, "give only one of --cache-size, --cache-fraction and --cache-tokens");
  }
  if (arguments.cacheSize == 0 || arguments.cacheFraction == 0)
    fail(ErrorCode::InvalidArgument, "the cache's size is 0");
  auto& cache = options.cache;
  auto& transceiver = options.transceiver;
  cache.freeFraction = arguments.cacheFraction.value_or(0);
  cache.tokens = arguments.cacheTokens.value_or(0);
  if (!arguments.cacheFraction && !arguments.cacheTokens)
    cache.capacity = arguments.cacheSize.value_or(kDefaultCacheSize);

  auto const staging = [&] { return stagingLimit(options.spec, cache.memory, transceiver).in(cache.memory); };
  bool const tuned = transceiver.stagingBytes || transceiver.fallbackBytes || transceiver.chunkBytes;
  if (!tuned && cache.capacity != 0 && staging() > cache.capacity / 2) {
    transceiver.stagingBytes = std::max<Bytes>(cache.capacity / 8, 32_KiB);
  }
  cache.stagingBytes = staging();
}

/// The three ways to size the cache are one setting, so a source that gives any hides them all from weaker sources.
void settleCacheSize(Command& command) {
  auto const names = {"--cache-size", "--cache-fraction", "--cache-tokens"};
  if (std::ranges::none_of(names, [&](auto const* name) { return command.given(name); })) return;
  for (auto const* name : names) command.find(name)->given = true;
}

void refuseDirectoryOptionsAlone(detail::DirectoryOptions const& options) {
  if (!options.url.empty()) return;
  for (auto const& [name, value] : {std::pair{"--node", options.node},
                                    {"--directory-password-file", options.passwordFile},
                                    {"--directory-ca-file", options.caFile},
                                    {"--directory-cert-file", options.certFile}}) {
    if (!value.empty()) fail(ErrorCode::InvalidArgument, "{} needs --directory", name);
  }
}

detail::ServerOptions optionsFrom(Command& command, ServeArguments& arguments) {
  bool const secretFileIsFlag = command.given("--secret-file");
  settleCacheSize(command);
  applyEnvironment(command);
  settleCacheSize(command);
  if (!arguments.config.empty()) applyConfigFile(command, arguments.config);
  detail::setLogLevel(arguments.logLevel);
  if (arguments.model.model.empty())
    fail(ErrorCode::InvalidArgument, "--model is required (see 'kvferry serve --help')");
  refuseDirectoryOptionsAlone(arguments.server.directory);

  auto options = arguments.server;
  auto& transceiver = options.transceiver;
  options.spec = arguments.model.spec();
  options.spec.revision = arguments.revision.value_or(options.spec.revision);
  if (!secretFileIsFlag) transceiver.secrets = detail::secretsFromEnvironment();
  if (transceiver.secrets.empty() && !arguments.secretFile.empty())
    transceiver.secrets = detail::readSecretFile(arguments.secretFile);

  // This changes the environment, so it comes before CUDA starts its threads.
  detail::selectNcclInterface(detail::Address::parse(transceiver.listen).host, transceiver.dataInterface);
  options.cache.rank = arguments.rank.value_or(0);
  if (auto const launched = arguments.rank ? std::nullopt : detail::launcherRank()) {
    placeRank(options, *launched);
    options.cache.memory = deviceFor(options.cache.memory, *launched);
  } else if (!arguments.rank && options.cache.topology.ranks() > 1) {
    detail::log(LogLevel::Warning, "there is no --rank and no launcher, so this is rank 0");
  }
  options.cache.acrossContainers = !transceiver.socketDir.empty();
  sizeCache(arguments, options);
  return options;
}

void raiseFileLimit(std::size_t requests) {
  rlimit files{};
  if (::getrlimit(RLIMIT_NOFILE, &files) != 0) return;
  files.rlim_cur = files.rlim_max;
  if (::setrlimit(RLIMIT_NOFILE, &files) != 0 || files.rlim_max < requests) {
    detail::log(LogLevel::Warning, "the limit on open files (ulimit -n) may not allow {} requests at once", requests);
  }
}

/// Readable after SIGTERM or SIGINT. A second SIGINT ends the process at once.
int catchStopSignals() {
  static auto const* const stop = new detail::Doorbell;
  struct sigaction action{};
  action.sa_handler = [](int) { stop->ring(); };
  action.sa_flags = SA_RESTART;
  ::sigaction(SIGTERM, &action, nullptr);
  action.sa_flags |= static_cast<int>(SA_RESETHAND);
  ::sigaction(SIGINT, &action, nullptr);
  // Whoever read the ready line may have closed our output.
  std::signal(SIGPIPE, SIG_IGN);
  return stop->fd();
}

int runServe(Command& command, ServeArguments& arguments) {
  int const stopFd = catchStopSignals();
  auto const options = optionsFrom(command, arguments);
  raiseFileLimit(options.maxRequests);
  detail::Server server(options);

  auto const capacity = server.capacity();
  detail::log(LogLevel::Info, "rank {} of {} serves {} on {}://{}: {} tokens in {} of {} memory", options.cache.rank,
              options.cache.topology.toString(), arguments.model.model,
              detail::requiresHttps(options) ? "https" : "http", server.httpAddress(), capacity.tokens,
              formatBytes(capacity.poolBytes), options.cache.memory.toString());
  fmt::print(R"({{"http":"{}","listen":"{}","role":"{}","rank":{},"descriptor":"{}"}})"
             "\n",
             server.httpAddress(), server.listenAddress(), toString(options.role), options.cache.rank,
             server.descriptor().toString());
  std::fflush(stdout);
  server.run(stopFd);
  return 0;
}

Syntax<std::string> addressSyntax() {
  return {"HOST:PORT", [](std::string_view text) { return detail::Address::parse(text), std::string(text); },
          std::identity{}};
}

Syntax<std::vector<std::string>> hostsSyntax() {
  auto const parse = [](std::string_view text) {
    std::vector<std::string> hosts;
    for (auto const host : detail::split(text, ',')) hosts.push_back(detail::Address::parse(detail::trim(host)).host);
    return hosts;
  };
  return {"HOSTS", parse, [](auto const& hosts) { return fmt::format("{}", fmt::join(hosts, ",")); }};
}

Syntax<Duration> positiveDuration() {
  auto const parse = [](std::string_view text) {
    auto const duration = parseDuration(text);
    if (duration <= Duration::zero()) fail(ErrorCode::InvalidArgument, "it must be longer than 0");
    return duration;
  };
  return {"TIME", parse, formatDuration};
}

void declareCache(Command& command, ServeArguments& arguments) {
  auto& cache = arguments.server.cache;
  // It may also come from the file or the environment.
  arguments.model.declare(command).required = false;
  command.option("--revision", arguments.revision, "A name for the weights. Peers with another are refused");
  command.option("--memory", cache.memory, "Where the pool lives");
  command.option("--cache-size", arguments.cacheSize, "The budget for the pool and staging. By default 1 GiB",
                 sizeSyntax());
  command.option("--cache-fraction", arguments.cacheFraction, "Or that budget as a part of the free memory");
  command.option("--cache-tokens", arguments.cacheTokens, "Or room for this many tokens", numberSyntax<Tokens>(1));
  command.option("--block-size", cache.blockSize, "Tokens in a block", numberSyntax<std::uint32_t>(1));
  command.option("--parallel", cache.topology, "How this side divides the model over its ranks");
  command.option("--rank", arguments.rank,
                 "By default from mpirun, srun or torchrun, which also offsets ports and device");
  command.option("--host-tier-size", cache.hostTierBytes, "Host memory that takes evicted prefixes", sizeSyntax());
  command.flag("--prefix-reuse", cache.prefixReuse, "Keep computed blocks for later requests. On by default");
  command.option("--request-tokens", cache.requestTokens, "The typical request, for dividing a hybrid model's pool");
  command.option("--cross-tokens", cache.crossTokens, "The typical input to cross attention, for dividing the pool");
  command.option("--step-tokens", cache.stepTokens, "The tokens that one step computes, for dividing the pool");
}

void declareTransfers(Command& command, ServeArguments& arguments) {
  auto& options = arguments.server.transceiver;
  command.option("--listen", options.listen, "For peers. Port 0 picks a free one", addressSyntax());
  command.option("--advertise", options.advertise, "HOST or HOST:PORT for tickets, if peers cannot dial --listen",
                 addressSyntax());
  declarePathOptions(command, options);
  command.option("--data-ports", options.dataPorts, "Ports for UCX's TCP", textSyntax("FIRST-LAST"));
  command.option("--lease", options.lease, "How long an offer lasts without renewal", positiveDuration());
  command.option("--max-lease", options.maxLease, "The age past which an offer cannot be renewed", positiveDuration());
  command.option("--timeout", options.timeout, "How long a fetch may go without progress", positiveDuration());
  command.option("--peer-timeout", options.peerTimeout, "How long a peer may show no sign of life", positiveDuration());
  command.option("--lanes", options.lanes, "Threads that copy and send");
  command.option("--staging-size", options.stagingBytes, "Staging allocated at start-up", sizeSyntax());
  command.option("--fallback-size", options.fallbackBytes, "The most staging that is added under load", sizeSyntax());
  command.option("--max-transfers", options.maxTransfers, "Offers and fetches in flight");
  command.option("--trace-events", options.traceEvents, "How many events GET /v1/trace keeps");
}

void declareDirectory(Command& command, detail::DirectoryOptions& options) {
  command.option("--directory", options.url,
                 "Where a fleet lists its prefixes: redis://HOST:PORT, or rediss:// for TLS", textSyntax("URL"));
  command.option("--node", options.node, "For the directory: a name that only the ranks of this node share",
                 textSyntax("NAME"));
  command.option("--directory-password-file", options.passwordFile, "In place of a password in the URL of --directory",
                 textSyntax("FILE"));
  command.option("--directory-ca-file", options.caFile,
                 "Who vouches for the directory. By default the system's authorities", textSyntax("FILE"));
  command.option("--directory-cert-file", options.certFile, "A certificate and its key, if the directory asks for one",
                 textSyntax("FILE"));
}

void declareService(Command& command, ServeArguments& arguments) {
  auto& options = arguments.server;
  command.option("--http", options.http, "For the API. Port 0 picks a free one", addressSyntax());
  command.option("--http-names", options.httpNames, "More names that lead to the API, as in a.example,10.0.0.7",
                 hostsSyntax());
  command.option("--http-cert-file", options.httpCertFile,
                 "The API's certificate, in place of the one that follows from the secret", textSyntax("FILE"));
  command.option("--http-key-file", options.httpKeyFile, "The key of --http-cert-file, unless it is in that file",
                 textSyntax("FILE"));
  command.flag("--allow-plain-http", options.allowPlainHttp, "Beyond loopback, for a proxy that does the TLS");
  command.option("--secret-file", arguments.secretFile, "Shared secrets, one on each line. Or set KVFERRY_SECRET",
                 textSyntax("FILE"));
  command.flag("--insecure", options.transceiver.insecure, "Allow listening beyond loopback with no secret");
  command.option("--sequence-ttl", options.sequenceTtl, "How long a sequence may lie unused", positiveDuration());
  command.option("--drain-timeout", options.drainTimeout, "How long transfers may go on after SIGTERM");
  command.option("--http-timeout", options.httpTimeout, "How long a request may stall", positiveDuration());
  command.option("--max-requests", options.maxRequests, "HTTP requests in flight",
                 numberSyntax<std::size_t>(1, 1U << 20U));
  command.option("--max-sequences", options.maxSequences, "Sequences at once", numberSyntax<std::size_t>(1));
  command.option("--log-level", arguments.logLevel, "debug, info, warning, error or off",
                 Syntax<LogLevel>{"LEVEL", detail::parseLogLevel, [](LogLevel) { return "info"; }});
}

}  // namespace

void declarePathOptions(Command& command, TransceiverOptions& options) {
  command.option("--data-interface", options.dataInterface, "UCX's RDMA ports and interfaces, and NCCL's interface");
  command.option("--path", options.path, "auto, direct, tcp, ucx, ucx-tcp or nccl");
  command.option("--require-links", options.requireLinks, "Fail fetches over any other link, as in rdma,cuda-ipc",
                 linksSyntax());
  command.option("--trusted-links", options.trustedLinks, "Links that may carry the cache in clear, as in rdma,tcp",
                 linksSyntax());
  command.option("--compression", options.compression, "Of staged chunks, without loss: auto, on or off",
                 nameSyntax("WHEN", parseCompression));
  command.option("--socket-dir", options.socketDir, "A folder shared with other containers, for the direct path",
                 textSyntax("DIR"));
  command.flag("--checksum", options.checksum, "Verify every fetch end to end");
  command.option("--chunk-size", options.chunkBytes, "The size of a staging slot", sizeSyntax());
  command.option("--max-sms", options.maxSms, "The most SMs that a copy kernel takes");
}

void declareServe(Command& command) {
  command.name = "serve";
  command.help = "Serve one rank's cache pool and transceiver over HTTP";
  command.footer =
      "Every option is also a key of the --config file, and a variable such as KVFERRY_CACHE_SIZE. Flags win, then "
      "variables.\nExample: kvferry serve --role context --model llama-3.1-8b --memory cuda:0 --cache-size 40GiB";
  auto& arguments = command.keep<ServeArguments>();
  command.option("--config", arguments.config, "A YAML file of these options", textSyntax("FILE"));
  command.option("--role", arguments.server.role, "context, generation or both", nameSyntax("ROLE", detail::parseRole));
  declareCache(command, arguments);
  declareTransfers(command, arguments);
  declareDirectory(command, arguments.server.directory);
  declareService(command, arguments);
  command.run = [&command, &arguments] { return runServe(command, arguments); };
}

}  // namespace kvferry::tools
