#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>

#include "doctor/trials.hpp"
#include "kvferry/detail/control.hpp"
#include "kvferry/detail/fail.hpp"

namespace kvferry::tools {
namespace {

using Problem = PairCheck::Problem;

struct Finding {
  Problem problem = Problem::None;
  std::string cause;
};

Finding explainSilence(PeerCheck const& context, PeerCheck const& generation) {
  auto const* const side = context.description ? "generation" : "context";
  auto const& error = *(context.description ? generation : context).trial.error;
  if (error.code() == ErrorCode::Unauthenticated && (context.description || generation.description)) {
    return {Problem::Secret,
            fmt::format("the other side accepts this command's secret, and the {} side does not", side)};
  }
  return {Problem::NoAnswer, fmt::format("the {} side did not describe itself: {}", side, error.what())};
}

/// During a rotation this process holds several secrets, and each side may have accepted a different one.
bool shareASecret(PeerCheck const& context, PeerCheck const& generation, Duration timeout) {
  auto const secrets = detail::secretsFromEnvironment();
  return secrets.size() < 2 || std::ranges::any_of(
                                   secrets,
                                   [&](std::string const& secret) {
                                     try {
                                       detail::describePeer(context.address, {secret}, timeout);
                                       detail::describePeer(generation.address, {secret}, timeout);
                                       return true;
                                     } catch (Error const& error) {
                                       if (error.code() != ErrorCode::Unauthenticated) throw;
                                       return false;
                                     }
                                   });
}

bool shareAStagedPath(detail::PeerDescription const& context, detail::PeerDescription const& generation) {
  return std::ranges::find_first_of(context.paths, generation.paths) != context.paths.end();
}

/// A rank that was told to stage neither exports its own pool nor maps another's. It says so only when asked for it.
bool takesDirectPath(PeerCheck const& side, Duration timeout) {
  auto const error = checkPeer(side.address, {.path = Path::Direct, .timeout = timeout}, {}).trial.error;
  return !error || std::string_view(error->what()).find("was told to use the path") == std::string_view::npos;
}

Finding comparePaths(PeerCheck const& context, PeerCheck const& generation, Duration timeout) {
  if (shareAStagedPath(*context.description, *generation.description)) return {};
  bool const exports = takesDirectPath(context, timeout);
  bool const maps = takesDirectPath(generation, timeout);
  if (exports && maps) return {};
  auto const listed = [](std::vector<std::string> paths, bool direct) {
    if (direct) paths.emplace_back("direct");
    return detail::printable(fmt::format("{}", fmt::join(paths, ", ")));
  };
  return {Problem::Path,
          fmt::format("no path in common: the context side has [{}] and the generation side [{}]",
                      listed(context.description->paths, exports), listed(generation.description->paths, maps))};
}

Finding compareSides(PeerCheck const& context, PeerCheck const& generation, Duration timeout) {
  if (!context.description || !generation.description) return explainSilence(context, generation);
  if (context.description->descriptor == generation.description->descriptor) {
    return {Problem::OneProcess, "both addresses lead to one process"};
  }
  try {
    if (!shareASecret(context, generation, timeout)) {
      return {Problem::Secret, "each side accepts one of this command's secrets, but neither accepts the other's"};
    }
    detail::requireSameCache(*context.description, *generation.description);
  } catch (Error const& error) {
    return {error.code() == ErrorCode::Mismatch ? Problem::Cache : Problem::NoAnswer, error.what()};
  }
  return comparePaths(context, generation, timeout);
}

}  // namespace

PairCheck checkPair(PeerCheck const& context, PeerCheck generation, Duration timeout) {
  auto [problem, cause] = compareSides(context, generation, timeout);
  bool const onlyDirect = problem == Problem::None && !shareAStagedPath(*context.description, *generation.description);
  return {std::move(generation), problem, std::move(cause), onlyDirect};
}

}  // namespace kvferry::tools
