#include "directory/redis.hpp"

#include <hiredis/hiredis.h>
#include <openssl/ssl.h>

#include <array>
#include <boost/url/parse.hpp>
#include <utility>

#include "kvferry/detail/fail.hpp"
#include "kvferry/detail/socket.hpp"
#include "kvferry/detail/text.hpp"
#include "kvferry/detail/text_file.hpp"

namespace kvferry::server {
namespace {

using detail::fail;

constexpr std::uint16_t kRedisPort = 6379;
constexpr Bytes kMostReplyBytes = 4_MiB;
constexpr int kMostElements = 4096;
constexpr std::string_view kBlanks = " \t\r\n";

std::string passwordIn(std::string const& file) {
  auto const text = detail::readTextFile(file, 4_KiB);
  auto const password = detail::trim(text, kBlanks);
  if (password.empty() || password.find_first_of("\r\n") != std::string_view::npos) {
    fail(ErrorCode::InvalidArgument, "'{}' must hold the directory's password, on one line", detail::printable(file));
  }
  return std::string(password);
}

void appendEncoded(std::string& bytes, RedisCommand const& command) {
  std::vector<char const*> words;
  std::vector<std::size_t> sizes;
  for (auto const& word : command) {
    words.push_back(word.data());
    sizes.push_back(word.size());
  }
  char* text = nullptr;
  auto const size = redisFormatCommandArgv(&text, static_cast<int>(words.size()), words.data(), sizes.data());
  if (size < 0) throw std::bad_alloc();
  std::unique_ptr<char, decltype(&redisFreeCommand)> const owner(text, redisFreeCommand);
  bytes.append(text, static_cast<std::size_t>(size));
}

std::string wordOf(redisReply const& reply) {
  if (reply.type == REDIS_REPLY_INTEGER) return std::to_string(reply.integer);
  return reply.str != nullptr ? std::string(reply.str, reply.len) : std::string();
}

RedisConnection::Reply wordsOf(redisReply const& reply) {
  if (reply.type == REDIS_REPLY_ERROR) fail(ErrorCode::Protocol, "it answers '{}'", detail::printable(wordOf(reply)));
  if (reply.type != REDIS_REPLY_ARRAY) return {wordOf(reply)};
  RedisConnection::Reply words;
  for (auto const* element : std::span(reply.element, reply.elements)) words.push_back(wordOf(*element));
  return words;
}

/// hiredis would allocate whatever an array says it holds. None of our commands is answered with a long or nested one.
std::unique_ptr<redisReader, decltype(&redisReaderFree)> newReader() {
  std::unique_ptr<redisReader, decltype(&redisReaderFree)> reader(redisReaderCreate(), redisReaderFree);
  if (!reader) throw std::bad_alloc();
  static redisReplyObjectFunctions const usual = *reader->fn;
  static redisReplyObjectFunctions bounded = [] {
    auto functions = usual;
    functions.createArray = [](redisReadTask const* task, auto elements) -> void* {
      bool const isOdd = task->parent != nullptr || std::cmp_greater(elements, kMostElements);
      return isOdd ? nullptr : usual.createArray(task, elements);
    };
    return functions;
  }();
  reader->fn = &bounded;
  return reader;
}

}  // namespace

RedisTarget::RedisTarget(detail::DirectoryOptions const& options) : certFile(options.certFile) {
  auto const url = boost::urls::parse_absolute_uri(detail::trim(options.url, kBlanks));
  auto const scheme = url ? detail::lowerCase(std::string(url->scheme())) : "";
  bool const isSecure = scheme == "rediss" || scheme == "valkeys";
  // Boost.URL 1.81 wraps some ports that are too large.
  std::uint16_t const port =
      url && url->has_port() ? detail::toNumber<std::uint16_t>(std::string(url->port())).value_or(0) : kRedisPort;
  if (!(isSecure || scheme == "redis" || scheme == "valkey") || url->encoded_host().empty() || url->has_query() ||
      port == 0) {
    fail(ErrorCode::InvalidArgument,
         "--directory must be redis://[USER:PASSWORD@]HOST[:PORT][/DB], or rediss:// for TLS, with any special "
         "character of the password percent-encoded");
  }
  address = {url->host_address(), port};

  auto const password = options.passwordFile.empty() ? url->password() : passwordIn(options.passwordFile);
  if (auto const user = url->user(); !user.empty()) {
    if (password.empty()) {
      fail(ErrorCode::InvalidArgument,
           "--directory has a user and no password. For a password alone, write redis://:PASSWORD@HOST");
    }
    greeting.push_back({"AUTH", user, password});
  } else if (!password.empty()) {
    greeting.push_back({"AUTH", password});
  }
  if (auto const path = url->path(); path.size() > 1) {
    if (!detail::toNumber<unsigned>(path.substr(1)))
      fail(ErrorCode::InvalidArgument, "--directory's path must be a database's number");
    greeting.push_back({"SELECT", path.substr(1)});
  }

  if (isSecure) {
    tls.emplace(ClientTls::Trust{.caFile = options.caFile, .systemAuthorities = options.caFile.empty()});
    newSession();
  } else if (!options.caFile.empty() || !certFile.empty()) {
    fail(ErrorCode::InvalidArgument, "the directory's certificates are for TLS: write rediss:// in --directory");
  }
}

Owned<SSL> RedisTarget::newSession() const {
  if (!tls) return nullptr;
  auto session = tls->connect(address.host);
  if (certFile.empty()) return session;
  // Otherwise OpenSSL would ask the terminal for an encrypted key's password.
  SSL_set_default_passwd_cb(session.get(), [](char*, int, int, void*) { return 0; });
  if (SSL_use_certificate_chain_file(session.get(), certFile.c_str()) != 1 ||
      SSL_use_PrivateKey_file(session.get(), certFile.c_str(), SSL_FILETYPE_PEM) != 1) {
    fail(ErrorCode::InvalidArgument, "'{}' must hold a certificate and its unencrypted key in PEM form: {}",
         detail::printable(certFile), takeOpenSslReason());
  }
  return session;
}

std::size_t RedisConnection::advance(TimePoint deadline, auto step) {
  for (;;) {
    auto const progress = step();
    auto const left = deadline - Clock::now();
    if (progress.ended()) {
      auto const reason = takeOpenSslReason();
      fail(ErrorCode::PeerLost, "the connection has ended{}{}", reason.empty() ? "" : ": ", reason);
    }
    if (left <= Duration::zero()) fail(ErrorCode::Timeout, "it did not answer in time");
    if (progress.bytes != 0) return progress.bytes;
    detail::awaitSocket(socket_.get(), progress.awaits, left);
  }
}

std::vector<RedisConnection::Reply> RedisConnection::run(std::span<RedisCommand const> commands, TimePoint deadline) {
  try {
    // The server may have closed a connection that was idle.
    if (!socket_ || stream_.peek().awaits == 0) connect(deadline);
    return exchange(commands, deadline);
  } catch (...) {
    stream_ = HttpStream();
    socket_ = {};
    throw;
  }
}

void RedisConnection::connect(TimePoint deadline) {
  stream_ = HttpStream();
  socket_ = detail::connectTo(target_.address, std::max(deadline - Clock::now(), Duration(1)));
  stream_ = HttpStream(socket_.get());
  if (auto session = target_.newSession()) {
    stream_.startTls(std::move(session));
    advance(deadline, [&] { return stream_.handshake(); });
    if (!ClientTls::certifies(stream_.tls(), target_.address.host)) {
      fail(ErrorCode::Unauthenticated, "its certificate is for another host");
    }
  }
  exchange(target_.greeting, deadline);
}

std::vector<RedisConnection::Reply> RedisConnection::exchange(std::span<RedisCommand const> commands,
                                                              TimePoint deadline) {
  std::string request;
  for (auto const& command : commands) appendEncoded(request, command);
  for (auto unsent = std::as_bytes(std::span(request)); !unsent.empty();) {
    unsent = unsent.subspan(advance(deadline, [&] { return stream_.write(unsent); }));
  }

  auto const reader = newReader();
  std::vector<Reply> replies;
  std::array<char, 16_KiB> piece{};
  for (Bytes received = 0; replies.size() < commands.size();) {
    void* next = nullptr;
    if (redisReaderGetReply(reader.get(), &next) != REDIS_OK || received > kMostReplyBytes) {
      fail(ErrorCode::Protocol, "it does not answer as Redis does");
    }
    if (std::unique_ptr<void, decltype(&freeReplyObject)> const reply{next, freeReplyObject}) {
      replies.push_back(wordsOf(*static_cast<redisReply const*>(next)));
      continue;
    }
    auto const size = advance(deadline, [&] { return stream_.read(std::as_writable_bytes(std::span(piece))); });
    received += size;
    redisReaderFeed(reader.get(), piece.data(), size);
  }
  return replies;
}

}  // namespace kvferry::server
