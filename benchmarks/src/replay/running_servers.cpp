#include "harness/servers.hpp"
#include "kvferry/detail/fail.hpp"
#include "replay/replay.hpp"

namespace kvferry::benchmarks {
namespace {

using detail::fail;
using detail::printable;

/// Appends the side's URLs in rank order, and returns what its servers have in common.
ServerInfo surveySide(std::string const& role, std::vector<std::string> const& urls, ClientOptions const& clientOptions,
                      std::vector<std::string>& ordered) {
  if (urls.empty()) fail(ErrorCode::InvalidArgument, "give a --{}-server for each {} rank too", role, role);
  std::optional<ServerInfo> first;
  std::vector<std::string> byRank;
  for (auto const& url : urls) {
    Client client(url, clientOptions);
    auto const info = ServerInfo::ask(client);
    if (info.role != role && info.role != "both") {
      fail(ErrorCode::InvalidArgument, "--{}-server: {} is a {} server", role, printable(url), printable(info.role));
    }
    if (!first) first = info;
    if (info.side.topology != first->side.topology) {
      fail(ErrorCode::Mismatch, "the {} server {} has {}, but {} has {}", role, printable(urls.front()),
           first->side.topology.toString(), printable(url), info.side.topology.toString());
    }
    byRank.resize(info.side.topology.ranks());
    if (!std::exchange(byRank.at(info.rank), url).empty()) {
      fail(ErrorCode::InvalidArgument, "two {} servers are rank {}", role, info.rank);
    }
  }
  if (auto const absent = std::ranges::find(byRank, ""); absent != byRank.end()) {
    fail(ErrorCode::InvalidArgument, "the {} side has {}, but no --{}-server is rank {}", role,
         first->side.topology.toString(), role, absent - byRank.begin());
  }
  ordered.insert(ordered.end(), byRank.begin(), byRank.end());
  return *first;
}

}  // namespace

RunningServers RunningServers::survey(ReplayOptions const& options) {
  std::vector<std::string> urls;
  auto const context = surveySide("context", options.contextServers, options.clientOptions(), urls);
  auto const generation = surveySide("generation", options.generationServers, options.clientOptions(), urls);
  detail::requireSameSpec(context.spec, generation.spec);
  return {.urls = std::move(urls), .spec = context.spec, .context = context.side, .generation = generation.side};
}

}  // namespace kvferry::benchmarks
