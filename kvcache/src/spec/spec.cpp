#include "kvferry/spec.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <numeric>

#include "kvferry/detail/checked.hpp"
#include "kvferry/detail/identity.hpp"
#include "kvferry/detail/model.hpp"
#include "spec/limits.hpp"
#include "spec/parts.hpp"

namespace kvferry {
namespace {

using detail::fail;
using detail::printable;

void requireRange(std::string_view where, std::string_view field, std::uint64_t value, std::uint64_t least,
                  std::uint64_t most) {
  if (value < least || value > most) {
    fail(ErrorCode::InvalidArgument, "{}: {} must be from {} to {}, not {}", where, field, least, most, value);
  }
}

/// Names appear in messages, logs and metrics as they are.
void requireName(std::string_view where, std::string_view field, std::string_view name) {
  auto const isPrintable = [](char c) { return c >= ' ' && c <= '~'; };
  if (name.size() > detail::kvcache::kMaxNameLength || !std::ranges::all_of(name, isPrintable)) {
    fail(ErrorCode::InvalidArgument, "{}: {} must be at most {} printable ASCII characters, not '{}'", where, field,
         detail::kvcache::kMaxNameLength, printable(name));
  }
}

void validateLayers(std::string_view where, GroupSpec const& group, std::uint32_t modelLayers) {
  requireRange(where, "the number of layers", group.layers.size(), 1, modelLayers);
  if (std::ranges::adjacent_find(group.layers, std::greater_equal{}) != group.layers.end()) {
    fail(ErrorCode::InvalidArgument, "{}: its layers must be ascending, with no repeats", where);
  }
  requireRange(where, "a layer number", group.layers.back(), 0, modelLayers - 1);
}

void validateRetention(std::string_view where, GroupSpec const& group) {
  requireRange(where, "retention", static_cast<std::uint64_t>(group.retention), 0,
               static_cast<std::uint64_t>(Retention::Cross));
  if (group.retention == Retention::Window) {
    requireRange(where, "window", group.window, 1, detail::kvcache::kMaxWindow);
    requireRange(where, "the number of sink tokens", group.sinkTokens, 0, detail::kvcache::kMaxWindow);
  } else if (group.window != 0 || group.sinkTokens != 0) {
    fail(ErrorCode::InvalidArgument, "{}: it has a window or sink tokens, but its retention is '{}'", where,
         toString(group.retention));
  }
  if (group.chunked && (group.retention != Retention::Window || group.sinkTokens != 0)) {
    fail(ErrorCode::InvalidArgument, "{}: only a window without sink tokens can be chunked", where);
  }
  requireRange(where, "the tokens of a cell", group.tokensPerCell, 1, detail::kvcache::kMaxTokensPerCell);
  if (group.tokensPerCell != 1 && group.retention != Retention::All) {
    fail(ErrorCode::InvalidArgument, "{}: it pools tokens into cells, so its retention must be 'all', not '{}'", where,
         toString(group.retention));
  }
}

/// Returns the bytes of one layer's cells for one token.
Bytes validateParts(std::string_view where, GroupSpec const& group) {
  requireRange(where, "the number of parts", group.parts.size(), 1, detail::kvcache::kMaxParts);
  Bytes bytes = 0;
  for (auto const& part : group.parts) {
    requireName(where, "a part's name", part.name);
    auto const inPart = fmt::format("{}, part '{}'", where, part.name);
    requireName(inPart, "format", part.format);
    requireRange(inPart, "heads", part.heads, 1, detail::kvcache::kMaxHeads);
    requireRange(inPart, "the bytes of a cell", part.cellBytes, 1, detail::kvcache::kMaxCellBytes);
    bytes += Bytes{part.heads} * part.cellBytes;
  }
  return bytes;
}

void validateIdentity(std::string_view where, detail::ModelIdentity const& identity) {
  requireRange(where, "the number of identity entries", identity.size(), 0, detail::kvcache::kMaxIdentityEntries);
  for (auto const& [name, value] : identity) {
    if (name.empty()) fail(ErrorCode::InvalidArgument, "{}: an identity entry has no name", where);
    requireName(where, "the name of an identity entry", name);
    requireName(where, fmt::format("the identity entry '{}'", name), value);
  }
}

template <class Value>
void requireSame(std::string_view field, Value const& context, Value const& generation) {
  if (context == generation) return;
  fail(ErrorCode::Mismatch, "the two sides' caches differ in {}: context has '{}', generation has '{}'", field,
       printable(fmt::format("{}", context), 300), printable(fmt::format("{}", generation), 300));
}

void requireSameParts(std::string const& ofGroup, GroupSpec const& context, GroupSpec const& generation) {
  // Before the count, because a different element type can change the number of parts and is the better explanation.
  for (std::size_t p = 0; p < std::min(context.parts.size(), generation.parts.size()); ++p) {
    auto const& ours = context.parts[p];
    auto const& theirs = generation.parts[p];
    requireSame(fmt::format("the name of part {} {}", p, ofGroup), ours.name, theirs.name);
    auto const ofPart = fmt::format("of part '{}' {}", printable(ours.name), ofGroup);
    requireSame("the format " + ofPart, ours.format, theirs.format);
    requireSame("the heads " + ofPart, ours.heads, theirs.heads);
    requireSame("the cell bytes " + ofPart, ours.cellBytes, theirs.cellBytes);
  }
  requireSame("the number of parts " + ofGroup, context.parts.size(), generation.parts.size());
}

void requireSameGroup(std::size_t index, GroupSpec const& context, GroupSpec const& generation) {
  requireSame(fmt::format("the name of group {}", index), context.name, generation.name);
  auto const ofGroup = fmt::format("of group '{}'", printable(context.name));
  requireSame("the retention " + ofGroup, toString(context.retention), toString(generation.retention));
  requireSame("the window " + ofGroup, context.window, generation.window);
  requireSame("the use of chunks " + ofGroup, context.chunked, generation.chunked);
  requireSame("the sink tokens " + ofGroup, context.sinkTokens, generation.sinkTokens);
  requireSame("the tokens of a cell " + ofGroup, context.tokensPerCell, generation.tokensPerCell);
  requireSame("the layers " + ofGroup, context.layers, generation.layers);
  requireSameParts(ofGroup, context, generation);
  requireSame("the use of opaque tiles " + ofGroup, context.tiled, generation.tiled);
}

}  // namespace

constexpr std::array<std::string_view, 4> kRetentions{"all", "window", "state", "cross"};

std::string_view toString(Retention retention) noexcept {
  auto const index = static_cast<std::size_t>(retention);
  return index < kRetentions.size() ? kRetentions[index] : "unknown";
}

Retention detail::parseRetention(std::string_view name) {
  return parseName<Retention>("a retention", name, kRetentions);
}

CacheSpec CacheSpec::attention(std::uint32_t layers, std::uint32_t kvHeads, std::uint32_t headSize, KvDtype dtype) {
  requireRange("cache spec", "layers", layers, 1, detail::kvcache::kMaxLayers);
  GroupSpec group{.name = "attention",
                  .layers = std::vector<std::uint32_t>(layers),
                  .parts = detail::kvcache::keyValueParts(kvHeads, headSize, headSize, dtype)};
  std::iota(group.layers.begin(), group.layers.end(), 0U);
  CacheSpec spec{.layers = layers, .groups = {std::move(group)}};
  spec.validate();
  return spec;
}

void CacheSpec::validate() const {
  constexpr std::string_view kWhere = "cache spec";
  requireName(kWhere, "model", model);
  requireName(kWhere, "revision", revision);
  requireRange(kWhere, "layers", layers, 1, detail::kvcache::kMaxLayers);
  requireRange(kWhere, "the number of groups", groups.size(), 1, detail::kvcache::kMaxGroups);
  validateIdentity(kWhere, identity);

  Bytes entryBytes = 0;
  for (auto const& group : groups) {
    requireName(kWhere, "a group's name", group.name);
    auto const where = fmt::format("{}, group '{}'", kWhere, group.name);
    validateLayers(where, group, layers);
    validateRetention(where, group);
    auto const groupBytes = detail::checkedProduct(validateParts(where, group), group.layers.size());
    entryBytes = detail::checkedSum(entryBytes, groupBytes);
  }
  requireRange(kWhere, "the bytes of one token", entryBytes, 1, detail::kvcache::kMaxEntryBytes);
}

void detail::requireSameSpec(CacheSpec const& context, CacheSpec const& generation) {
  if (context == generation) return;
  requireSame("the model", context.model, generation.model);
  requireSame("the revision", context.revision, generation.revision);
  requireSame("the number of layers", context.layers, generation.layers);
  requireSame("the number of groups", context.groups.size(), generation.groups.size());
  for (std::size_t g = 0; g < context.groups.size(); ++g) requireSameGroup(g, context.groups[g], generation.groups[g]);
  requireSameIdentity(context, generation);
}

}  // namespace kvferry
