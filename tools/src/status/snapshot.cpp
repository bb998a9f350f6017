#include "status/snapshot.hpp"

#include <fmt/ranges.h>

#include <algorithm>

#include "cli/table.hpp"
#include "kvferry/detail/fail.hpp"
#include "kvferry/detail/identity.hpp"
#include "kvferry/detail/text.hpp"
#include "kvferry/units.hpp"

namespace kvferry::tools {
namespace {

using Json = nlohmann::ordered_json;

template <class Reading>
auto asAnswer(Reading reading) {
  try {
    return reading();
  } catch (Json::exception const& error) {
    detail::fail(ErrorCode::Protocol, "the answer is not a kvferry server's status: {}",
                 detail::printable(error.what()));
  }
}

/// Ids and models are users' text, which must not steer the terminal.
std::string textOf(Json const& value) { return detail::printable(value.get<std::string>(), 1000); }
std::string countOf(Json const& value) { return withCommas(value.get<std::uint64_t>()); }
std::string sizeOf(Json const& value) { return formatBytes(value.get<Bytes>()); }

std::string timeOf(Json const& seconds) {
  std::chrono::duration<double> const time(std::clamp(seconds.get<double>(), 0.0, 1e9));
  return formatDuration(std::chrono::duration_cast<Duration>(time));
}

/// By the server's own clock. Its descriptor changes when it restarts, and its counters begin again.
Json ratesOf(Json const& now, Json const* earlier) {
  bool const restarted = earlier != nullptr && earlier->at("descriptor") != now.at("descriptor");
  bool const sinceStart = earlier == nullptr || restarted;
  auto const growth = [&](std::string const& path) {
    Json::json_pointer const pointer(path);
    return now.at(pointer).get<double>() - (sinceStart ? 0 : earlier->at(pointer).get<double>());
  };
  double const seconds = growth("/uptime_seconds");
  auto const rate = [&](std::string const& path) { return seconds > 0 ? std::max(growth(path), 0.0) / seconds : 0; };
  Json rates{{"seconds", seconds}, {"since_start", sinceStart}, {"restarted", restarted}};
  for (std::string const kind : {"offers", "fetches"}) {
    rates[kind] = {{"per_second", rate("/" + kind + "/succeeded")}, {"bytes_per_second", rate("/" + kind + "/bytes")}};
  }
  return rates;
}

/// A server of release 0.1.0 compresses nothing, and gives no wire bytes.
Json withWireBytes(Json status) {
  for (auto const* kind : {"offers", "fetches"}) {
    auto& counters = status.at(kind);
    counters.emplace("wire_bytes", counters.at("bytes").get<Bytes>());
  }
  return status;
}

std::string describeBlocks(Json const& blocks) {
  return fmt::format("{} in all: {} free, {} cached, {} used, {} pinned", countOf(blocks.at("total")),
                     countOf(blocks.at("free")), countOf(blocks.at("cached")), countOf(blocks.at("used")),
                     countOf(blocks.at("pinned")));
}

/// A server of release 0.1.0 gives no identity.
std::string describeIdentity(Json const& status) {
  std::vector<std::string> names;
  CacheSpec spec{.revision = textOf(status.at("revision"))};
  if (!spec.revision.empty()) names.emplace_back("revision");
  auto const identity = status.value("identity", Json::object());
  for (auto const& entry : identity.items()) {
    spec.identity[entry.key()] = textOf(entry.value());
    names.push_back(detail::printable(entry.key()));
  }
  auto compared = fmt::format("peers are compared by geometry{}{}", names.empty() ? "" : ", ", fmt::join(names, ", "));
  if (detail::identifiesWeights(spec)) return compared;
  return "nothing identifies the weights: give --model a folder that has them, or set --revision; " + compared;
}

std::string summary(Json const& status, Json const& rates) {
  auto const model = textOf(status.at("model"));
  auto const revision = textOf(status.at("revision"));
  auto const& prefix = status.at("prefix");
  auto const& staging = status.at("staging");
  Table table;
  table.add({"Server",
             fmt::format("{}, rank {} of {}, listening on {}, up {}{}{}", textOf(status.at("role")),
                         countOf(status.at("rank")), textOf(status.at("parallel")), textOf(status.at("listen")),
                         timeOf(status.at("uptime_seconds")), rates.at("restarted").get<bool>() ? ", RESTARTED" : "",
                         status.at("draining").get<bool>() ? ", DRAINING" : "")});
  table.add({"Cache", fmt::format("{}{}, on {}, {} tokens a block", model.empty() ? "an unnamed model" : model,
                                  revision.empty() ? "" : " revision " + revision, textOf(status.at("memory")),
                                  countOf(status.at("block_size")))});
  table.add({"Identity", describeIdentity(status)});
  table.add({"Blocks", describeBlocks(status.at("blocks"))});
  if (status.at("host_tier").at("total") != 0) table.add({"Host tier", describeBlocks(status.at("host_tier"))});
  table.add({"Prefixes",
             fmt::format("{} of {} requests hit, {} of {} tokens reused, {} evictions", countOf(prefix.at("hits")),
                         countOf(prefix.at("queries")), countOf(prefix.at("reused_tokens")),
                         countOf(prefix.at("queried_tokens")), countOf(prefix.at("evictions")))});
  table.add({"Staging", fmt::format("{} in use, {} allocated, at most {}; {} chunks through the fallback",
                                    sizeOf(staging.at("used_bytes")), sizeOf(staging.at("allocated_bytes")),
                                    sizeOf(staging.at("limit_bytes")), countOf(staging.at("fallback_uses")))});
  table.add({"Clients", fmt::format("sequences {}, attached engines {}", countOf(status.at("sequences")),
                                    countOf(status.at("attachments")))});
  return table.toString();
}

std::string transfers(Json const& status, Json const& rates) {
  Table table("lrrrrrrrl");
  table.add({"Transfers", "active", "succeeded", "failed", "bytes", "on the wire", "per second", "rate",
             rates.at("since_start").get<bool>() ? "(since start)" : "(last " + timeOf(rates.at("seconds")) + ")"});
  std::string failures;
  for (std::string const kind : {"offers", "fetches"}) {
    auto const& counters = status.at(kind);
    std::uint64_t failed = 0;
    for (auto const& item : counters.at("failed").items()) {
      failed += item.value().get<std::uint64_t>();
      failures +=
          fmt::format("  {} that failed with {}: {}\n", kind, detail::printable(item.key()), countOf(item.value()));
    }
    table.add({"  " + kind, countOf(counters.at("active")), countOf(counters.at("succeeded")), withCommas(failed),
               sizeOf(counters.at("bytes")), sizeOf(counters.at("wire_bytes")),
               fmt::format("{:.1f}", rates.at(kind).at("per_second").get<double>()),
               sizeOf(rates.at(kind).at("bytes_per_second")) + "/s"});
  }
  return table.toString() + failures;
}

std::string peers(Json const& list) {
  if (list.empty()) return "No peer is connected.\n";
  Table table("lrl");
  table.add({"Peers", "rank", "for", "path", "link", "encrypted", "why not faster"});
  for (auto const& peer : list) {
    table.add({"  " + textOf(peer.at("address")), countOf(peer.at("rank")), textOf(peer.at("kind")),
               textOf(peer.at("path")), textOf(peer.at("link")), peer.value("encrypted", false) ? "yes" : "no",
               textOf(peer.at("reason"))});
  }
  return table.toString();
}

std::string holdersOf(Json const& list, std::size_t most) {
  if (list.empty()) return "Nothing holds blocks.\n";
  Table table("lllrrl");
  table.add({"Holders", "kind", "phase", "blocks", "age", "peers"});
  for (std::size_t i = 0; i < std::min(most, list.size()); ++i) {
    auto const& holder = list.at(i);
    table.add({"  " + textOf(holder.at("id")), textOf(holder.at("kind")), textOf(holder.at("phase")),
               countOf(holder.at("blocks")), timeOf(holder.at("age_seconds")),
               detail::joinEach(holder.at("peers"), " ", textOf)});
  }
  if (list.size() <= most) return table.toString();
  return table.toString() + fmt::format("  and {} younger\n", withCommas(list.size() - most));
}

}  // namespace

StatusSnapshot::StatusSnapshot(std::string const& status, std::string const& holders) {
  asAnswer([&] {
    status_ = withWireBytes(Json::parse(status));
    holders_ = Json::parse(holders).at("holders");
    ratesOf(status_, nullptr);
  });
}

std::string StatusSnapshot::toText(std::optional<StatusSnapshot> const& earlier, std::size_t holders) const {
  return asAnswer([&] {
    auto const rates = ratesOf(status_, earlier ? &earlier->status_ : nullptr);
    return fmt::format("{}\n{}\n{}\n{}", summary(status_, rates), transfers(status_, rates), peers(status_.at("peers")),
                       holdersOf(holders_, holders));
  });
}

std::string StatusSnapshot::toJson(std::optional<StatusSnapshot> const& earlier) const {
  auto object = status_;
  object["rates"] = ratesOf(status_, earlier ? &earlier->status_ : nullptr);
  object["holders"] = holders_;
  return object.dump() + '\n';
}

std::string errorAsJson(Error const& error) {
  Json const object{{"error", {{"code", toString(error.code())}, {"message", error.what()}}}};
  return object.dump(-1, ' ', false, Json::error_handler_t::replace) + '\n';
}

}  // namespace kvferry::tools
