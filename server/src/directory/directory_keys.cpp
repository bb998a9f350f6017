#include "directory/directory_keys.hpp"

#include <openssl/crypto.h>

#include "kvferry/detail/identity.hpp"
#include "kvferry/detail/sha256.hpp"
#include "kvferry/detail/text.hpp"

namespace kvferry::server {
namespace {

constexpr std::size_t kNameBytes = 16;
constexpr std::size_t kMostTeamRanks = 4096;

detail::Sha256::Value keyedHash(std::string_view key, std::initializer_list<std::string_view> parts) {
  std::string text;
  for (auto const part : parts) text += fmt::format("{}:{}", part.size(), part);
  return detail::hmac(key, text);
}

/// Half of it, so that whoever reads a prefix's key cannot go on from there and test guesses at the next run.
std::string nameOf(detail::Sha256::Value const& hash) { return detail::toHex(std::span(hash).first(kNameBytes)); }

}  // namespace

std::string Team::toString() const { return fmt::format("{}:{}:{}", id, ranks, incarnation); }

std::optional<Team> Team::parse(std::string_view text) {
  auto const parts = detail::split(text, ':');
  if (parts.size() != 3 || parts[0].size() != 2 * kNameBytes) return std::nullopt;
  auto const ranks = detail::toNumber<std::size_t>(parts[1]).value_or(0);
  auto const incarnation = detail::toNumber<std::uint64_t>(parts[2]);
  if (ranks == 0 || ranks > kMostTeamRanks || !incarnation) return std::nullopt;
  return Team{std::string(parts[0]), ranks, *incarnation};
}

std::string Team::keyOf(std::size_t position) const { return fmt::format("kvferry:1:rank:{}:{}", id, position); }

DirectoryKeys::DirectoryKeys(std::string const& secret, CacheSpec spec) {
  // A revision stands in for these.
  if (!spec.revision.empty()) {
    std::erase_if(spec.identity, [](auto const& entry) { return detail::isAboutWeights(entry.first); });
  }
  key_ = detail::toHex(keyedHash(secret, {"kvferry directory 1", spec.toJson()}));
}

std::vector<std::string> DirectoryKeys::keysOf(Prompt const& prompt) const {
  std::vector<std::string> keys;
  auto hash = keyedHash(key_, {"prefix", prompt.salt, prompt.inputKey});
  for (auto rest = std::span(prompt.tokens); rest.size() >= kRunTokens; rest = rest.subspan(kRunTokens)) {
    hash = detail::Sha256().add(std::as_bytes(std::span(hash))).add(std::as_bytes(rest.first(kRunTokens))).finish();
    keys.push_back("kvferry:1:prefix:" + nameOf(hash));
  }
  return keys;
}

std::string DirectoryKeys::teamId(std::string const& node, Rank firstRank) const {
  return nameOf(keyedHash(key_, {"team", node, std::to_string(firstRank)}));
}

std::string DirectoryKeys::sign(std::string const& key, Descriptor const& descriptor) const {
  auto const text = descriptor.toString();
  return nameOf(keyedHash(key_, {"rank", key, text})) + text;
}

std::optional<Descriptor> DirectoryKeys::verify(std::string const& key, std::string_view value) const {
  if (value.size() <= 2 * kNameBytes) return std::nullopt;
  auto const text = value.substr(2 * kNameBytes);
  auto const proof = nameOf(keyedHash(key_, {"rank", key, text}));
  if (CRYPTO_memcmp(proof.data(), value.data(), proof.size()) != 0) return std::nullopt;
  return Descriptor::parse(text);
}

}  // namespace kvferry::server
