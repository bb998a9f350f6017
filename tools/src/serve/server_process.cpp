#include "serve/server_process.hpp"

#include <fcntl.h>
#include <unistd.h>

#include <array>
#include <csignal>
#include <nlohmann/json.hpp>

#include "kvferry/detail/fail.hpp"

namespace kvferry::tools {

ServerProcess::ServerProcess(std::string name, std::vector<std::string> flags) : name_(std::move(name)) {
  std::array<int, 2> ends{};
  if (::pipe2(ends.data(), O_CLOEXEC) != 0) detail::failSystem("cannot create a pipe");
  output_ = detail::FileDescriptor(ends[0]);
  detail::FileDescriptor const writeEnd(ends[1]);
  flags.insert(flags.begin(), {"serve", "--listen=127.0.0.1:0", "--http=127.0.0.1:0", "--log-level=warning"});
  process_.emplace(detail::ChildProcess::Options{.command = flags, .output = writeEnd.get(), .thisProgram = true});
}

std::string ServerProcess::awaitUrl(Duration timeout) {
  if (auto const line = detail::readLineFrom(output_, timeout)) {
    return nlohmann::json::parse(*line).at("http").get<std::string>();
  }
  if (process_->wait(std::chrono::seconds(2))) {
    detail::fail(ErrorCode::System, "{} {}, and its reason is on stderr", name_, process_->describeExit());
  }
  detail::fail(ErrorCode::Timeout, "{} did not start within {}", name_, formatDuration(timeout));
}

std::optional<Error> ServerProcess::stop(Duration timeout) {
  process_->signal(SIGTERM);
  if (process_->wait(timeout) == 0) return std::nullopt;
  return detail::makeError(ErrorCode::System, "{} {}", name_, process_->describeExit());
}

}  // namespace kvferry::tools
