#include "kvferry/client.hpp"

#include <poll.h>
#include <unistd.h>

#include <atomic>
#include <csignal>
#include <thread>

#include "kvferry/detail/allocation.hpp"
#include "kvferry/detail/socket.hpp"
#include "server/serve.hpp"
#include "support/files.hpp"
#include "support/gpu.hpp"

namespace kvferry::test {
namespace {

using namespace std::chrono_literals;

/// Calls visit(address in the pool, the cell's pattern) for an unsharded kModel, by the strides alone.
template <class Visit>
void forEachCell(Layout const& pool, SequenceInfo const& sequence, Range layers, Visit visit) {
  std::array<std::byte, 16> pattern{};
  auto const& group = pool.groups[0];
  for (auto region = 2 * layers.begin; region < 2 * layers.end; ++region) {
    auto const& [base, blockStride, headStride, tokenStride] = group.regions[region];
    for (std::uint32_t head = 0; head < 4; ++head) {
      for (auto token = static_cast<std::uint32_t>(sequence.cachedTokens); token < sequence.tokens; ++token) {
        writePattern(pattern.data(), pattern.size(), 1, {0, region / 2, region % 2, head, token});
        visit(static_cast<std::byte*>(base) + sequence.tables[0].ids[token / group.blockSize] * blockStride +
                  head * headStride + token % group.blockSize * tokenStride,
              pattern);
      }
    }
  }
}

void compute(Layout const& pool, SequenceInfo const& sequence, Range layers = {0, 4}) {
  forEachCell(pool, sequence, layers, [&](std::byte* cell, auto const& pattern) {
    detail::copyBytes(cell, pool.memory, pattern.data(), Memory::host(), pattern.size());
  });
}

bool holdsPattern(Layout const& pool, SequenceInfo const& sequence) {
  bool same = true;
  forEachCell(pool, sequence, {0, 4}, [&](std::byte const* cell, auto const& pattern) {
    auto found = pattern;
    detail::copyBytes(found.data(), Memory::host(), cell, pool.memory, found.size());
    same &= found == pattern;
  });
  return same;
}

std::string textOf(std::vector<std::byte> const& bytes) {
  return {reinterpret_cast<char const*>(bytes.data()), bytes.size()};
}

/// An engine that has finished one request, and is half-way through another, until it is killed.
int runEngine(char const* url) {
  Client client(url);
  auto const pool = client.attach();
  auto const finished = client.allocate(prompt(70));
  compute(pool, finished);
  client.markReady(finished.id);
  client.offer(finished.id);

  auto const unfinished = client.allocate(prompt(200));
  client.offer(unfinished.id, {.streaming = true});
  compute(pool, unfinished, {0, 2});
  client.markReady(unfinished.id, {.layers = Range{0, 2}});
  std::puts("half-way");
  std::fflush(stdout);
  return ::pause();
}

void streamBetweenAttachedEngines(Words const& arguments) {
  Serve const context(arguments);
  Serve const generation(arguments);
  Client prefill(context.url);
  Client decode(generation.url);
  auto const source = prefill.attach();
  auto const destination = decode.attach();

  Ticket const early{"request", 50, {prefill.descriptor()}};
  auto const fetch = decode.fetch(early, {.tokens = prompt(50)});
  auto const sequence = prefill.allocate(prompt(50));
  compute(source, sequence, {0, 1});
  prefill.markReady(sequence.id, {.layers = Range{0, 1}});
  EXPECT_EQ(prefill.offer(sequence.id, {.transfer = "request", .streaming = true}), early);
  compute(source, sequence, {1, 4});
  EXPECT_EQ(prefill.markReady(sequence.id, {.tokens = 32}).state, SequenceState::Allocated);
  EXPECT_EQ(decode.wait(fetch.id, 20ms).state, SequenceState::Receiving);
  std::string const payload("first\0token", 11);
  EXPECT_EQ(prefill.markReady(sequence.id, {.layers = Range{1, 4}, .payload = payload}).state, SequenceState::Ready);

  auto const fetched = decode.wait(fetch.id, 25s);
  ASSERT_EQ(fetched.state, SequenceState::Ready);
  EXPECT_EQ(fetched.fetch->payload, payload);
  EXPECT_EQ(fetched.fetch->route.path, Path::Direct);
  EXPECT_TRUE(holdsPattern(destination, fetched));
  EXPECT_TRUE(textOf(decode.get(fetch.id)) == shardOf(1, 50));
  EXPECT_TRUE(prefill.waitForOffer(sequence.id, 25s).offer.value().ok());
  prefill.detach();
  decode.remove(fetch.id);
  EXPECT_TRUE(context.holdsNothing());
  EXPECT_TRUE(generation.holdsNothing());
}

void killAnEngine(Words const& arguments) {
  Serve const server(arguments);
  Process engine({programFolder() / "test_server", "--engine", server.url});
  ASSERT_EQ(engine.readLine(), "half-way");
  EXPECT_EQ(server.get("/v1/holders")["holders"].size(), 4U);
  engine.signal(SIGKILL);
  EXPECT_TRUE(server.holdsNothing());
  EXPECT_EQ(server.get("/v1/status")["attachments"], 0);

  Client successor(server.url);
  auto const pool = successor.attach();
  auto const sequence = successor.allocate(prompt(200));
  EXPECT_EQ(sequence.cachedTokens, 64U);
  compute(pool, sequence);
  successor.markReady(sequence.id);
  EXPECT_TRUE(textOf(successor.get(sequence.id)) == shardOf(1, 200));
}

/// Takes one request on each connection, and answers with the next of `replies`. For an empty one it only hangs up.
class MockServer {
 public:
  explicit MockServer(Words replies)
      : thread_([this, replies = std::move(replies)] {
          for (auto const& reply : replies) answer(reply);
        }) {}

  std::string url() const { return listener_.address().toString(); }

  static std::string reply(int status, json const& body) {
    auto const text = body.dump();
    return "HTTP/1.1 " + std::to_string(status) +
           " Mock\r\nConnection: close\r\nContent-Length: " + std::to_string(text.size()) + "\r\n\r\n" + text;
  }

  /// Once all the replies are sent.
  Words requests() {
    thread_.join();
    return requests_;
  }

 private:
  void answer(std::string const& reply) {
    ASSERT_NE(detail::awaitSocket(listener_.fd(), POLLIN, 25s), 0);
    auto const socket = listener_.accept().socket;
    ASSERT_NE(detail::awaitSocket(socket.get(), POLLIN, 25s), 0);
    // The client writes a short request in one piece.
    std::array<char, 4096> piece{};
    auto const count = ::recv(socket.get(), piece.data(), piece.size(), 0);
    ASSERT_GT(count, 0);
    requests_.emplace_back(piece.data(), static_cast<std::size_t>(count));
    ::send(socket.get(), reply.data(), reply.size(), MSG_NOSIGNAL);
  }

  detail::Listener listener_{{"127.0.0.1"}, false};
  Words requests_;
  std::jthread thread_;
};

json readySequence() {
  return json::parse(R"({"id": "s", "state": "ready", "num_tokens": 1, "cached_tokens": 0, "kv_bytes": 4,
                         "block_tables": [[0]]})");
}

Words const kOnGpu{"--memory", "cuda:0", "--cache-size", "256MiB"};

TEST(Client, StreamsBetweenAttachedEngines) { streamBetweenAttachedEngines({}); }

TEST(Client, StreamsBetweenEnginesAttachedToServersWithASocketFolder) {
  ScratchFolder const sockets;
  streamBetweenAttachedEngines({"--socket-dir", sockets.path()});
}

TEST(Client, StreamsBetweenEnginesAttachedToServersWithASocketFolderOnAGpu) {
  KVFERRY_NEEDS_GPU();
  ScratchFolder const sockets;
  streamBetweenAttachedEngines(kOnGpu + Words{"--socket-dir", sockets.path()});
}

TEST(Client, StreamsBetweenAttachedEnginesOnAGpu) {
  KVFERRY_NEEDS_GPU();
  streamBetweenAttachedEngines(kOnGpu);
}

TEST(Client, KilledMidRequestLeavesOnlyItsPrefix) { killAnEngine({}); }

TEST(Client, KilledMidRequestLeavesOnlyItsPrefixOnAGpu) {
  KVFERRY_NEEDS_GPU();
  killAnEngine(kOnGpu);
}

TEST(Client, UnmapsWhenTheServerDrainsOrDies) {
  auto const mapped = [] { return readFile("/proc/self/maps").find("memfd:") != std::string::npos; };
  for (int const signal : {SIGTERM, SIGKILL}) {
    Serve server;
    std::atomic<bool> told = false;
    Client client(server.url);
    std::optional pool = client.attach([&] { told = true; });
    auto const sequence = client.allocate(10);
    EXPECT_TRUE(client.attached());
    EXPECT_EQ(server.stop(signal), signal == SIGTERM ? 0 : 128 + SIGKILL);
    EXPECT_TRUE(eventually([&] { return told.load(); }));
    EXPECT_FALSE(client.attached());

    compute(*pool, sequence);
    EXPECT_TRUE(mapped());
    pool.reset();
    EXPECT_FALSE(mapped());
    EXPECT_TRUE(throws(ErrorCode::Unreachable, {}, [&] { client.allocate(10); }));

    Serve const restarted({"--http", server.ready["http"]});
    EXPECT_TRUE(throws(ErrorCode::NotFound, {"attach again"}, [&] { client.allocate(10); }));
    client.attach();
    EXPECT_EQ(client.allocate(10).tokens, 10U);
  }
}

TEST(Client, WorksUnattachedAndThrowsTheServersErrors) {
  Serve const server;
  Client client(server.url + "/");
  auto const bytes = shardOf(1, 5000);
  auto const sequence = client.allocate(5000, {.salt = "tenant"});
  EXPECT_EQ(sequence.kvBytes, bytes.size());
  EXPECT_TRUE(
      throws(ErrorCode::InvalidArgument, {"bytes"}, [&] { client.put(sequence.id, std::vector<std::byte>(30_MiB)); }));
  EXPECT_EQ(client.put(sequence.id, std::as_bytes(std::span(bytes))).state, SequenceState::Ready);
  EXPECT_TRUE(textOf(client.get(sequence.id)) == bytes);

  auto const ticket = client.offer(sequence.id);
  client.renew(ticket);
  client.release(ticket);
  EXPECT_TRUE(client.waitForOffer(sequence.id, 25s).offer.value().ok());
  auto const failed = client.wait(client.fetch(ticket, {.sequence = {.salt = "tenant"}}).id, 25s);
  EXPECT_EQ(failed.state, SequenceState::Failed);
  EXPECT_TRUE(isError(failed.fetch.value().error.value(), ErrorCode::OfferEnded));

  EXPECT_TRUE(throws(ErrorCode::NotFound, {"a/b c"}, [&] { client.wait("a/b c", 0s); }));
  EXPECT_TRUE(throws(ErrorCode::OutOfMemory, {}, [&] { client.allocate(1'000'000); }));
  EXPECT_TRUE(throws(ErrorCode::InvalidArgument, {"target"}, [&] { client.request("GET", "/ HTTP/1.1\r\nA: b"); }));
  EXPECT_EQ(client.request("GET", "/healthz"), "ok\n");
}

TEST(Client, RepeatsAPutWhoseAnswerWasLostUnderTheSameKey) {
  MockServer server({"", MockServer::reply(200, readySequence())});
  EXPECT_EQ(Client(server.url()).put("s", std::vector<std::byte>(4)).state, SequenceState::Ready);
  auto const requests = server.requests();
  ASSERT_EQ(requests.size(), 2U);
  EXPECT_NE(requests[0].find("Idempotency-Key: "), std::string::npos);
  EXPECT_EQ(requests[0], requests[1]);
}

TEST(Client, ReadsWireBytesOrTakesAnOlderServersBytes) {
  auto older = readySequence();
  older["fetch"] = json::parse(R"({"transfer": "t", "state": "succeeded", "path": "tcp", "link": "tcp",
      "reason": "", "bytes": 4, "skipped_bytes": 0, "waiting_seconds": 0, "elapsed_seconds": 1})");
  auto current = older;
  current["fetch"]["wire_bytes"] = 3;
  MockServer const server({MockServer::reply(200, older), MockServer::reply(200, current)});
  for (Bytes const expected : {4U, 3U}) EXPECT_EQ(Client(server.url()).wait("s", 0s).fetch.value().wireBytes, expected);
}

TEST(Client, ReadsWhatANewerServerAdds) {
  auto sequence = readySequence();
  sequence["colour"] = "blue";
  sequence["fetch"] = json::parse(R"({"transfer": "t", "state": "succeeded", "path": "warp", "link": "laser",
      "reason": "", "bytes": 4, "skipped_bytes": 0, "waiting_seconds": 0, "elapsed_seconds": 1})");
  MockServer const newer({MockServer::reply(200, sequence)});
  auto const outcome = Client(newer.url()).wait("s", 0s).fetch.value();
  EXPECT_TRUE(outcome.ok());
  EXPECT_EQ(outcome.bytes, 4U);

  for (auto const remedy : {Remedy::Retry, Remedy::Recompute, Remedy::Reconfigure, Remedy::Restart}) {
    json const error{{"code", "over_quota"}, {"message", "too much"}, {"remedy", toString(remedy)}};
    MockServer const refusing({MockServer::reply(429, {{"error", error}})});
    try {
      Client(refusing.url()).remove("s");
      ADD_FAILURE() << "the refusal was not thrown";
    } catch (Error const& thrown) {
      EXPECT_EQ(thrown.remedy(), remedy);
      EXPECT_STREQ(thrown.what(), "over_quota: too much");
    }
  }
}

TEST(Client, NamesABadUrlAndASilentServer) {
  EXPECT_TRUE(throws(ErrorCode::InvalidArgument, {"http://HOST:PORT"}, [] { Client("ftp://localhost:1"); }));
  detail::Listener const silent({"127.0.0.1"}, false);
  Client client(silent.address().toString(), {.timeout = 100ms});
  EXPECT_TRUE(throws(ErrorCode::Timeout, {"did not answer"}, [&] { client.descriptor(); }));
}

}  // namespace
}  // namespace kvferry::test

int main(int argc, char** argv) {
  if (argc == 3 && std::string_view(argv[1]) == "--engine") return kvferry::test::runEngine(argv[2]);
  testing::InitGoogleTest(&argc, argv);
  return RUN_ALL_TESTS();
}
