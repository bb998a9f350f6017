#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <vector>

#include "identity/entries.hpp"
#include "kvferry/detail/fail.hpp"

namespace kvferry::detail {
namespace {

using namespace kvcache;

constexpr std::size_t kMostDifferencesShown = 4;

bool isSampleOfWeights(std::string_view name) { return name == kWeightsEntry || name.starts_with("weights ("); }

/// Engines apply a checkpoint's KV scales only to a cache of 8 bits or fewer.
bool isUnscaled(GroupSpec const& group) {
  return std::ranges::all_of(group.parts, [](PartSpec const& part) {
    return part.format == "bf16" || part.format == "fp16" || part.format == "fp32";
  });
}

/// The names of the entries that must agree and do not. Those about weights come last, so that the advice for them
/// never hides another difference.
std::vector<std::string> differingEntries(CacheSpec const& context, CacheSpec const& generation) {
  std::vector<std::string> names;
  for (auto const& [name, value] : context.identity) {
    auto const other = generation.identity.find(name);
    if (other == generation.identity.end() || other->second == value) continue;
    if (isAboutWeights(name) && !context.revision.empty()) continue;
    if (name == kKvScalesEntry && std::ranges::all_of(context.groups, isUnscaled)) continue;
    names.push_back(name);
  }
  std::ranges::stable_sort(names, {}, isAboutWeights);
  return names;
}

}  // namespace

bool isAboutWeights(std::string_view name) { return name.find("weights") != std::string_view::npos; }

bool identifiesWeights(CacheSpec const& spec) { return comparesWeights(spec, spec); }

bool comparesWeights(CacheSpec const& context, CacheSpec const& generation) {
  if (!context.revision.empty() || !generation.revision.empty()) return true;
  return std::ranges::any_of(context.identity, [&](auto const& entry) {
    return isSampleOfWeights(entry.first) && generation.identity.contains(entry.first);
  });
}

void requireSameIdentity(CacheSpec const& context, CacheSpec const& generation) {
  auto const names = differingEntries(context, generation);
  if (names.empty()) return;
  std::vector<std::string> differences;
  for (auto const& name : std::span(names).first(std::min(names.size(), kMostDifferencesShown))) {
    differences.push_back(fmt::format("{}: context has '{}', generation has '{}'", printable(name),
                                      printable(context.identity.at(name)), printable(generation.identity.at(name))));
  }
  if (names.size() > differences.size())
    differences.push_back(fmt::format("{} more", names.size() - differences.size()));
  fail(ErrorCode::Mismatch, "the two sides' models differ in {}. {}", fmt::join(differences, "; and in "),
       isAboutWeights(names.front())
           ? "Load the same checkpoint on both or, if they are meant to share caches, give both the same revision"
           : "Start both from the same checkpoint, with the same overrides");
}

}  // namespace kvferry::detail
