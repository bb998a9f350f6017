// The directory's connection, against a name server and a Redis that misbehave.

#include "directory/redis.hpp"

#include <dlfcn.h>
#include <netdb.h>
#include <poll.h>

#include <atomic>
#include <future>

#include "kvferry/client.hpp"
#include "kvferry/detail/socket.hpp"
#include "server/serve.hpp"

namespace {

std::atomic<bool> dnsMayAnswer = false;

}  // namespace

/// Stands in for DNS for one name, so that the test asks no real server.
extern "C" int getaddrinfo(char const* name, char const* service, addrinfo const* hints, addrinfo** result) {
  static auto* const real = reinterpret_cast<decltype(&getaddrinfo)>(::dlsym(RTLD_NEXT, "getaddrinfo"));
  bool const isOurs = name != nullptr && std::string_view(name) == "silent.test";
  if (!isOurs || (hints->ai_flags & AI_NUMERICHOST) != 0) return real(name, service, hints, result);
  dnsMayAnswer.wait(false);
  return EAI_NONAME;
}

namespace kvferry::test {
namespace {

using namespace std::chrono_literals;

server::RedisConnection::Reply askRedisAt(std::string const& address, Duration timeout) {
  server::RedisTarget const target({.url = "redis://" + address});
  return server::RedisConnection(target).run({{server::RedisCommand{"PING"}}}, Clock::now() + timeout).at(0);
}

/// Asks a server that sends these bytes and then stays silent.
server::RedisConnection::Reply askRedisThatAnswers(std::string const& bytes) {
  detail::Listener const listener({"127.0.0.1", 0}, false);
  auto const keptOpen = std::async(std::launch::async, [&] {
    detail::awaitSocket(listener.fd(), POLLIN, 30s);
    auto socket = listener.accept().socket;
    for (std::string_view rest = bytes; !rest.empty() && detail::awaitSocket(socket.get(), POLLOUT, 30s) == POLLOUT;) {
      auto const sent = ::send(socket.get(), rest.data(), rest.size(), MSG_NOSIGNAL);
      if (sent < 0) break;
      rest.remove_prefix(static_cast<std::size_t>(sent));
    }
    return socket;
  });
  return askRedisAt(listener.address().toString(), 30s);
}

TEST(Redis, DnsThatNeverAnswersCostsOnlyTheDeadline) {
  dnsMayAnswer = false;
  auto const began = Clock::now();
  EXPECT_TRUE(throws(ErrorCode::Unreachable, {"DNS does not answer"}, [] { askRedisAt("silent.test", 50ms); }));
  EXPECT_LT(Clock::now() - began, 10s);
  dnsMayAnswer = true;
  dnsMayAnswer.notify_all();
}

TEST(Redis, RepliesThatAreTooLongOrNestedAreRefusedWithoutWaitingForTheRest) {
  EXPECT_EQ(askRedisThatAnswers("*4096\r\n" + repeated(":7\r\n", 4096)), Words(4096, "7"));
  for (auto const& reply :
       Words{"*4097\r\n", "*2000000000\r\n", "*1\r\n*1\r\n", "$100000000\r\n" + std::string(5_MiB, 'x')}) {
    EXPECT_TRUE(throws(ErrorCode::Protocol, {"as Redis does"}, [&] { askRedisThatAnswers(reply); }))
        << reply.substr(0, 20);
  }
}

TEST(Urls, APortThatIsTooLargeIsRefusedAndNeverWrapped) {
  // Each but the first is 6379 when it is cut to 16, 32 or 64 bits.
  for (std::string const port : {"65536", "71915", "4294973675", "18446744073709557995"}) {
    EXPECT_TRUE(throws(ErrorCode::InvalidArgument, {"--directory must be"}, [&] {
      server::RedisTarget const target({.url = "redis://127.0.0.1:" + port});
    })) << port;
    EXPECT_TRUE(throws(ErrorCode::InvalidArgument, {"65535"}, [&] { Client const client("http://127.0.0.1:" + port); }))
        << port;
  }
  EXPECT_EQ(server::RedisTarget({.url = "redis://127.0.0.1:65535"}).address.port, 65535);
}

}  // namespace
}  // namespace kvferry::test
