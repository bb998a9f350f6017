#include <random>

#include "doctor/trials.hpp"
#include "kvferry/client.hpp"
#include "kvferry/detail/fail.hpp"
#include "kvferry/detail/system.hpp"
#include "serve/server_process.hpp"

namespace kvferry::tools {
namespace {

using detail::fail;

constexpr char const* kModel = "layers=4,kv_heads=4,head_size=64";
constexpr Tokens kTokens = 512;

/// A server on loopback. It starts in the background, so that two can start at once.
struct LocalServer : ServerProcess {
  LocalServer(std::string const& role, Memory memory, Path path)
      : ServerProcess("a local server",
                      {"--role=" + role, fmt::format("--model={}", kModel), "--memory=" + memory.toString(),
                       fmt::format("--path={}", toString(path)), fmt::format("--cache-tokens={}", kTokens), "--rank=0",
                       "--drain-timeout=0", "--log-level=error"}) {}

  ~LocalServer() { stop(std::chrono::seconds(2)); }

  Client connect(Duration timeout) { return Client(awaitUrl(timeout), {.timeout = timeout}); }
};

/// Has no short period, so that a misplaced block shows.
std::vector<std::byte> patternOf(Bytes size) {
  std::vector<std::byte> bytes(size);
  std::mt19937_64 random(detail::randomWord());
  for (auto& byte : bytes) byte = static_cast<std::byte>(random());
  return bytes;
}

Route moveOneRequest(Client context, Client generation, Duration timeout) {
  auto const source = context.allocate(kTokens);
  auto const bytes = patternOf(source.kvBytes);
  context.put(source.id, bytes);
  auto const ticket = context.offer(source.id);
  auto const copy = generation.wait(generation.fetch(ticket, {.timeout = timeout}).id, 2 * timeout);
  if (!copy.fetch) fail(ErrorCode::Timeout, "the fetch did not end by its deadline");
  if (copy.fetch->error) throw Error(*copy.fetch->error);
  if (generation.get(copy.id) != bytes) fail(ErrorCode::Corrupt, "the bytes that arrived are not those that were sent");
  return copy.fetch->route;
}

Trial tryPair(Path path, Memory from, Memory to, Duration timeout) {
  Trial trial{.asked = path, .memory = to};
  try {
    LocalServer context("context", from, path);
    LocalServer generation("generation", to, path);
    auto sender = context.connect(timeout);
    trial.route = moveOneRequest(std::move(sender), generation.connect(timeout), timeout);
  } catch (Error const& error) {
    trial.error = error;
  }
  return trial;
}

}  // namespace

std::vector<Trial> tryLocalPairs(TrialOptions const& options, Inventory const& inventory) {
  auto const gpus = static_cast<int>(inventory.gpus.size());
  auto const from = options.memory.value_or(gpus > 0 ? Memory::cuda(0) : Memory::host());
  auto const to = from.isCuda() && gpus > 1 ? Memory::cuda((from.device() + 1) % gpus) : from;

  std::vector paths{Path::Auto, Path::Tcp, Path::Ucx, Path::UcxTcp};
  if (from != to && inventory.nccl.whyUnavailable.empty()) paths.push_back(Path::Nccl);
  if (options.path) paths = {*options.path};

  std::vector<Trial> trials;
  trials.reserve(paths.size());
  for (auto const path : paths) trials.push_back(tryPair(path, from, to, options.timeout));
  return trials;
}

}  // namespace kvferry::tools
