#include "server/serve.hpp"

#include <fmt/core.h>

#include <csignal>
#include <numeric>

#include "kvferry/detail/address.hpp"

namespace kvferry::test {
namespace {

json requireOk(Reply const& reply) {
  if (reply.status != 200) throw std::runtime_error(fmt::format("status {}: {}", reply.status, reply.body));
  return reply.parsed();
}

Words withSmallCache(Words variables) {
  variables.insert(variables.end(), {fmt::format("KVFERRY_MODEL={}", kModel), "KVFERRY_CACHE_SIZE=32MiB"});
  return variables;
}

}  // namespace

Reply Reply::parse(std::string const& text) {
  auto const end = text.find("\r\n\r\n");
  if (!text.starts_with("HTTP/1.1 ") || end == std::string::npos) throw std::runtime_error("not a response: " + text);
  return {std::stoi(text.substr(9, 3)), text.substr(0, end), text.substr(end + 4)};
}

testing::AssertionResult Reply::is(int expected, std::string_view code, std::string_view phrase) const {
  if (status == expected && parsed().at("error").at("code") == code &&
      parsed()["error"].at("message").get<std::string>().find(phrase) != std::string::npos) {
    return testing::AssertionSuccess();
  }
  return testing::AssertionFailure() << "status " << status << ": " << body.substr(0, 500);
}

Words Serve::commandWith(Words const& arguments) {
  Words command{
      programFolder() / "kvferry", "serve", "--listen", "127.0.0.1:0", "--http", "127.0.0.1:0", "--lanes", "1"};
  command.insert(command.end(), arguments.begin(), arguments.end());
  return command;
}

Serve::Serve(Words const& arguments, Words const& variables)
    : process(commandWith(arguments), withSmallCache(variables)),
      ready(json::parse(process.readLine())),
      url("http://" + ready.at("http").get<std::string>()),
      port(detail::Address::parse(ready["http"].get<std::string>()).port) {}

Serve::~Serve() {
  if (stopped_) return;
  EXPECT_NO_THROW(EXPECT_EQ(stop(SIGTERM), 0));
}

int Serve::stop(int signal) {
  stopped_ = true;
  process.signal(signal);
  return process.wait();
}

std::string Serve::format(std::string const& method, std::string const& target, std::string const& body,
                          std::string const& headers) {
  return fmt::format("{} {} HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\nContent-Length: {}\r\n{}\r\n{}", method,
                     target, body.size(), headers, body);
}

Reply Serve::call(std::string const& method, std::string const& target, std::string const& body,
                  std::string const& headers) const {
  auto reply = Reply::parse(RawSocket(port, format(method, target, body, headers)).read());
  expectDocumented(method, target, reply);
  return reply;
}

json Serve::get(std::string const& target) const { return requireOk(call("GET", target)); }

json Serve::post(std::string const& target, json const& body) const {
  return requireOk(call("POST", target, body.dump()));
}

std::string Serve::fill(json const& request, std::string const& bytes) const {
  auto path = pathOf(post("/v1/sequences", request));
  EXPECT_EQ(requireOk(call("PUT", path + "/kv", bytes))["state"], "ready");
  return path;
}

json Serve::fetch(json const& request) const { return get(pathOf(post("/v1/fetches", request)) + "?wait=25s"); }

double Serve::metric(std::string const& sample) const {
  auto const text = call("GET", "/metrics").body;
  auto const line = "\nkvferry_" + sample + " ";
  auto const place = text.find(line);
  return place != std::string::npos ? std::stod(text.substr(place + line.size())) : -1;
}

testing::AssertionResult Serve::holdsNothing() const {
  json status;
  bool const empty = eventually([&] {
    status = get("/v1/status");
    auto const& blocks = status["blocks"];
    return status["sequences"] == 0 && status["staging"]["used_bytes"] == 0 && get("/v1/holders")["holders"].empty() &&
           blocks["free"].get<int>() + blocks["cached"].get<int>() == blocks["total"];
  });
  return empty ? testing::AssertionSuccess() : testing::AssertionFailure() << status.dump();
}

RawSocket Serve::attachEngine() const {
  RawSocket engine(port, format("POST", "/v1/attachments"));
  EXPECT_EQ(Reply::parse(engine.read("}\n")).status, 200);
  return engine;
}

std::string headerOf(std::string const& method, std::string const& target, std::string const& headers) {
  return fmt::format("{} {} HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\n{}\r\n\r\n", method, target, headers);
}

std::string chunked(std::string const& body) {
  std::string text;
  for (std::size_t at = 0; at < body.size(); at += 70'001) {
    auto const chunk = body.substr(at, 70'001);
    text += fmt::format("{:x}\r\n{}\r\n", chunk.size(), chunk);
  }
  return text + "0\r\n\r\n";
}

Reply sendRaw(Serve const& server, std::string const& bytes) {
  return Reply::parse(RawSocket(server.port, bytes).read());
}

testing::AssertionResult refusesToStart(Words const& arguments, int code, std::string const& phrase,
                                        Words const& variables) {
  Process process(Serve::commandWith(arguments), variables);
  int const exitCode = process.wait();
  if (exitCode == code && process.log().find(phrase) != std::string::npos) return testing::AssertionSuccess();
  return testing::AssertionFailure() << "exit code " << exitCode << ": " << process.log();
}

std::string repeated(std::string_view text, std::size_t times) {
  std::string all;
  for (std::size_t i = 0; i < times; ++i) all += text;
  return all;
}

std::vector<std::int32_t> prompt(std::size_t length) {
  std::vector<std::int32_t> tokens(length);
  std::iota(tokens.begin(), tokens.end(), 0);
  return tokens;
}

std::string shardOf(std::uint64_t request, Tokens tokens, ReferenceRank const& rank, Tokens startToken,
                    CacheSpec const& spec) {
  std::string body;
  for (std::uint32_t layer = 0; layer < spec.layers; ++layer) {
    for (std::uint32_t g = 0; g < spec.groups.size(); ++g) {
      auto const& group = spec.groups[g];
      if (std::ranges::count(rank.layers(spec, group), layer) == 0) continue;
      auto const kept = rank.tokens(group, 16, tokens, startToken);
      for (std::uint32_t part = 0; part < group.parts.size(); ++part) {
        auto const size = group.parts[part].cellBytes;
        for (auto const head : rank.heads(group.parts[part])) {
          for (auto const& token : kept) {
            body.resize(body.size() + size);
            writePattern(reinterpret_cast<std::byte*>(&body[body.size() - size]), size, request,
                         {g, layer, part, head, token.token});
          }
        }
      }
    }
  }
  return body;
}

}  // namespace kvferry::test
