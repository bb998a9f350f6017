// Where one request ends and the next begins, and what a request that breaks a limit is told.

#include <fcntl.h>
#include <fmt/core.h>
#include <poll.h>

#include <sstream>
#include <thread>

#include "kvferry/detail/socket.hpp"
#include "server/serve.hpp"

namespace kvferry::test {
namespace {

TEST(Framing, ABodyIsNeverRunAsTheNextRequest) {
  Serve const server;
  auto const victim = pathOf(server.post("/v1/sequences", {{"num_tokens", 1}}));
  auto const hidden = Serve::format("DELETE", victim);
  auto const length = fmt::format("Content-Length: {}", hidden.size());
  std::string const post = "POST /v1/sequences HTTP/1.1\r\n";
  for (auto const& [header, status] : std::vector<std::pair<std::string, int>>{
           {post + "Transfer-Encoding: gzip", 400},
           {post + "Transfer-Encoding: identity", 400},
           {post + "Transfer-Encoding:", 400},
           {post + "Transfer-Encoding: chunked, gzip", 400},
           {post + "Transfer-Encoding: gzip, chunked", 400},
           {post + "Transfer-Encoding: xchunked", 400},
           {post + "Transfer-Encoding: gzip\r\nTransfer-Encoding: chunked", 400},
           {post + "Transfer-Encoding : chunked", 400},
           {post + "Transfer-Encoding: gzip\r\nContent-Length: 0", 400},
           {post + "Content-Length: 0\r\nTransfer-Encoding: chunked", 400},
           {post + "Content-Length: 0\r\n" + length, 400},
           {post + "Content-Length: 0\r\nContent-Length: 0", 400},
           {post + "Content-Length: 0, 0", 400},
           {post + "Content-Length: -0", 400},
           {post + "Content-Length: +0", 400},
           {post + "Content-Length: 0x0", 400},
           {post + "Content-Length:", 400},
           {post + "Content-Length: 18446744073709551616", 400},
           {post + "X: y\n" + length, 400},
           {post + "Host: localhost\r\nHost: pages.example", 400},
           {post + "Expect: a-miracle\r\n" + length, 417},
           {post + "Content-Encoding: gzip\r\n" + length, 415},
           {post + "Origin: http://page.test\r\n" + length, 403},
           {post + "Host: pages.example\r\nExpect: 100-continue\r\n" + length, 403},
           {"POST /v1/sequences HTTP/1.0\r\nConnection: keep-alive\r\nTransfer-Encoding: chunked", 400},
           {"POST /v1/sequences?colour=blue HTTP/1.1\r\n" + length, 400},
           {"POST /nowhere HTTP/1.1\r\n" + length, 404},
           {"PUT " + victim + "/kv HTTP/1.1\r\nExpect: 100-continue\r\n" + length, 400},
           {"GET /healthz HTTP/1.1\r\nTransfer-Encoding: gzip", 400},
           {"GET /healthz HTTP/1.1\r\n" + length, 200},
           {"HEAD /v1/status HTTP/1.1\r\n" + length, 200},
           {"GET " + victim + "?wait=10ms HTTP/1.1\r\n" + length, 200},
           {"DELETE /v1/sequences/other HTTP/1.1\r\n" + length, 200}}) {
    auto const replies = RawSocket(server.port, header + "\r\n\r\n" + hidden).read();
    EXPECT_EQ(Reply::parse(replies).status, status) << header;
    EXPECT_EQ(countOf(replies, "\r\nConnection: "), 1U) << header;
    ASSERT_EQ(server.call("GET", victim).status, 200) << header;
  }

  // The same bytes do run when they are a request.
  auto const inChunks = post + "Transfer-Encoding: Chunked\r\n\r\n" + chunked(R"({"num_tokens": 1})");
  EXPECT_EQ(countOf(RawSocket(server.port, inChunks + hidden).read(), "HTTP/1.1 200"), 2U);
  EXPECT_EQ(server.call("GET", victim).status, 404);
}

/// A blocking socket, whose errors the test can see.
detail::FileDescriptor dial(Serve const& server) {
  auto socket = detail::connectTo({"127.0.0.1", server.port}, std::chrono::seconds(25));
  ::fcntl(socket.get(), F_SETFL, 0);
  return socket;
}

int statusFrom(detail::FileDescriptor const& socket) {
  std::string start(12, '\0');
  return ::recv(socket.get(), start.data(), start.size(), MSG_WAITALL) == 12 ? std::stoi(start.substr(9)) : -1;
}

/// As most clients do, it reads only after it has sent all, and gives up if the connection is reset before that.
int statusAfterSending(Serve const& server, Words const& pieces, std::chrono::milliseconds pause = {}) {
  auto const socket = dial(server);
  for (auto const& piece : pieces) {
    if (::send(socket.get(), piece.data(), piece.size(), MSG_NOSIGNAL) != std::ssize(piece)) return -1;
    std::this_thread::sleep_for(pause);
  }
  return statusFrom(socket);
}

TEST(Framing, ARequestThatBreaksALimitIsAnsweredAndNotReset) {
  Serve const server;
  std::string const much(20_MiB, 'x');
  auto const inChunks = headerOf("POST", "/v1/sequences", "Transfer-Encoding: chunked");
  for (auto const& [request, status] : std::vector<std::pair<std::string, int>>{
           {Serve::format("POST", "/v1/sequences", much), 413},
           {Serve::format("POST", "/v1/attachments", much.substr(0, 1_MiB)), 413},
           {Serve::format("GET", "/" + much), 431},
           {Serve::format("GET", "/healthz", "", "X: " + much + "\r\n"), 431},
           {Serve::format("GET", "/healthz", "", repeated("X: y\r\n", 100'000)), 431},
           {inChunks + "1;" + much, 431},
           {inChunks + "0\r\nX: " + much.substr(0, 70'000) + "\r\n\r\n", 431},
           {inChunks + std::string(20, 'f') + "\r\n" + much, 400}}) {
    EXPECT_EQ(statusAfterSending(server, {request}), status) << request.substr(0, 120);
  }
  Words const trickled =
      Words{"GET /healthz HTTP/1.1\r\nX"} + Words(8, ": " + much.substr(0, 3000) + "\r\nX") + Words{": y\r\n\r\n"};
  EXPECT_EQ(statusAfterSending(server, trickled, std::chrono::milliseconds(5)), 431);
}

TEST(Framing, ARefusedBodyMayTakeLongerThanTheTimeoutToArrive) {
  Serve const server({"--http-timeout", "2s"});
  auto const pieces = Words{headerOf("POST", "/v1/sequences", "Content-Length: 99999999")} + Words(60, "slowly");
  EXPECT_EQ(statusAfterSending(server, pieces, std::chrono::milliseconds(50)), 413);
}

TEST(Framing, LargeBodiesShareOneBudget) {
  Serve const server({"--http-timeout", "1h"});
  auto const unfinished = headerOf("POST", "/v1/sequences", "Content-Length: 16777216") + std::string(15_MiB, ' ');
  // Seventeen fit.
  std::vector<detail::FileDescriptor> senders;
  while (senders.size() < 18) {
    auto const socket = senders.emplace_back(dial(server)).get();
    ASSERT_EQ(::send(socket, unfinished.data(), unfinished.size(), MSG_NOSIGNAL), std::ssize(unfinished));
  }
  EXPECT_TRUE(eventually([&] {
    return std::ranges::any_of(senders, [](auto const& sender) {
      return detail::awaitSocket(sender.get(), POLLIN, {}) != 0 && statusFrom(sender) == 503;
    });
  }));
  EXPECT_EQ(server.post("/v1/sequences", {{"num_tokens", 1}})["state"], "allocated");
  senders.clear();
  auto const large = R"({"num_tokens": 1})" + std::string(2_MiB, ' ');
  EXPECT_TRUE(eventually([&] { return server.call("POST", "/v1/sequences", large).status == 200; }));
}

long processorTicksIn(std::string const& statFile) {
  auto const stat = readFile(statFile);
  std::istringstream text(stat.substr(stat.rfind(')') + 2));
  Words const fields{std::istream_iterator<std::string>(text), {}};
  return std::stol(fields.at(11)) + std::stol(fields.at(12));
}

TEST(Framing, LargeJsonIsNotParsedOnTheThreadThatAnswersProbes) {
  Serve const server;
  auto const pid = server.process.pid();
  auto const ticks = [&] {
    return std::pair(processorTicksIn(fmt::format("/proc/{0}/task/{0}/stat", pid)),
                     processorTicksIn(fmt::format("/proc/{}/stat", pid)));
  };
  // Processor time, which a busy machine does not add to.
  auto const body = R"({"tokens": [)" + repeated("0,", 500'000) + "0]}";
  auto const before = ticks();
  while (ticks().second - before.second < 100) {
    ASSERT_TRUE(server.call("POST", "/v1/sequences", body, "Idempotency-Key: k\r\n").is(507, "out_of_memory"));
  }
  auto const after = ticks();
  EXPECT_LT(after.first - before.first, (after.second - before.second) / 2);
}

TEST(Framing, LargeBodiesThatArriveTogetherEachGetTheirOwnAnswer) {
  Serve const server;
  std::vector<RawSocket> callers;
  for (std::size_t i = 0; i < 8; ++i) {
    auto const body = json{{"tokens", prompt(5000 - i)}, {"salt", std::to_string(i)}}.dump();
    callers.emplace_back(server.port, Serve::format("POST", "/v1/sequences", i % 2 == 0 ? body : body + "}"));
  }
  for (std::size_t i = 0; i < callers.size(); i += 2) {
    EXPECT_EQ(Reply::parse(callers[i].read()).parsed()["num_tokens"], 5000 - i);
    EXPECT_TRUE(Reply::parse(callers[i + 1].read()).is(400, "invalid_argument", "not valid JSON"));
  }
}

}  // namespace
}  // namespace kvferry::test
