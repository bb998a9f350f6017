#include "kvferry/topology.hpp"

#include <fmt/ranges.h>

#include <algorithm>

#include "kvferry/detail/fail.hpp"
#include "kvferry/detail/plan.hpp"
#include "kvferry/detail/text.hpp"

namespace kvferry {
namespace {

using detail::fail;
using detail::printable;
using detail::trim;

constexpr std::uint64_t kMaxRanks = 65536;

std::vector<std::string_view> split(std::string_view text, char separator) {
  std::vector<std::string_view> items;
  for (auto end = text.find(separator); end != std::string_view::npos; end = text.find(separator)) {
    items.push_back(trim(text.substr(0, end)));
    text.remove_prefix(end + 1);
  }
  items.push_back(trim(text));
  return items;
}

std::uint32_t parseCount(std::string_view key, std::string_view text) {
  if (auto const value = detail::toNumber<std::uint32_t>(text)) return *value;
  fail(ErrorCode::InvalidArgument, "topology key {} needs a whole number, not '{}'", key, printable(text));
}

bool parseSwitch(std::string_view key, std::string_view text) {
  if (text == "1" || text == "true") return true;
  if (text == "0" || text == "false") return false;
  fail(ErrorCode::InvalidArgument, "topology key {} needs 0 or 1, not '{}'", key, printable(text));
}

void assign(Topology& topology, std::string_view key, std::string_view value) {
  if (key == "tp") {
    topology.tp = parseCount(key, value);
  } else if (key == "pp") {
    topology.pp = parseCount(key, value);
  } else if (key == "cp") {
    topology.cp = parseCount(key, value);
  } else if (key == "cp_interleave") {
    topology.cpInterleave = parseCount(key, value);
  } else if (key == "attention_dp") {
    topology.attentionDp = parseSwitch(key, value);
  } else if (key == "stages") {
    for (auto const layers : split(value, ':')) topology.stageLayers.push_back(parseCount(key, layers));
  } else {
    fail(ErrorCode::InvalidArgument,
         "'{}' is not a topology key: use tp, pp, stages, attention_dp, cp or cp_interleave", printable(key));
  }
}

}  // namespace

Topology Topology::parse(std::string_view text) {
  Topology topology;
  if (trim(text).empty()) return topology;
  std::vector<std::string_view> keys;
  auto const given = [&](std::string_view key) { return std::find(keys.begin(), keys.end(), key) != keys.end(); };
  for (auto const item : split(text, ',')) {
    auto const pair = split(item, '=');
    if (pair.size() != 2) {
      fail(ErrorCode::InvalidArgument, "'{}' in topology '{}' is not key=value, as in tp=4,pp=2", printable(item),
           printable(text));
    }
    if (given(pair[0])) fail(ErrorCode::InvalidArgument, "topology '{}' gives {} twice", printable(text), pair[0]);
    assign(topology, pair[0], pair[1]);
    keys.push_back(pair[0]);
  }
  if (given("stages") && !given("pp")) topology.pp = static_cast<std::uint32_t>(topology.stageLayers.size());
  topology.validate();
  return topology;
}

std::string Topology::toString() const {
  std::string text = fmt::format("tp={}", tp);
  if (pp != 1) text += fmt::format(",pp={}", pp);
  if (!stageLayers.empty()) text += fmt::format(",stages={}", fmt::join(stageLayers, ":"));
  if (attentionDp) text += ",attention_dp=1";
  if (cp != 1) text += fmt::format(",cp={}", cp);
  if (cpInterleave != 0) text += fmt::format(",cp_interleave={}", cpInterleave);
  return text;
}

void Topology::validate() const {
  auto const refuse = [&](std::string_view reason) {
    fail(ErrorCode::InvalidArgument, "topology {} {}", printable(toString()), reason);
  };
  if (tp == 0 || pp == 0 || cp == 0) refuse("has no ranks: tp, pp and cp must each be at least 1");
  if (std::max({tp, pp, cp}) > kMaxRanks || std::uint64_t{tp} * pp * cp > kMaxRanks) {
    refuse(fmt::format("has more than {} ranks", kMaxRanks));
  }
  if (!stageLayers.empty() && stageLayers.size() != pp) {
    refuse(fmt::format("lists {} stages, but pp is {}", stageLayers.size(), pp));
  }
  if (std::uint64_t{cpInterleave} * cp > detail::kMaxTokens)
    refuse("deals more tokens a round than a request may have");
}

}  // namespace kvferry
