#pragma once

#include <csignal>
#include <nlohmann/json.hpp>

#include "kvferry/detail/socket.hpp"
#include "support/expect.hpp"
#include "support/process.hpp"

namespace kvferry::test {

using nlohmann::json;

inline constexpr char const* kSecret = "a-secret-of-enough-length";

inline Words kvferry(Words const& arguments) { return Words{programFolder() / "kvferry"} + arguments; }

/// A port of our own on which nothing accepts: connections succeed, and then hear nothing.
inline detail::Listener silentPort() { return {{"127.0.0.1"}, false}; }

/// 4 KiB a token, on free ports of loopback. Later flags win.
inline Words serveCommand(Words const& arguments = {}) {
  return kvferry({"serve", "--model=layers=4,kv_heads=4,head_size=64", "--cache-tokens=256", "--lanes=1",
                  "--listen=127.0.0.1:0", "--http=127.0.0.1:0"}) +
         arguments;
}

struct Server {
  explicit Server(Words const& command = serveCommand(), Words const& variables = {}) : process(command, variables) {
    auto const ready = json::parse(process.readLine());
    http = ready.at("http");
    listen = ready.at("listen");
  }

  int stop() {
    process.signal(SIGTERM);
    return process.wait();
  }

  Process process;
  std::string http;
  std::string listen;
};

}  // namespace kvferry::test
