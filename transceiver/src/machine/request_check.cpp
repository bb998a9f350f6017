#include "machine/request_check.hpp"

#include <fmt/ranges.h>

#include "kvferry/detail/fail.hpp"

namespace kvferry::detail::transceiver {
namespace {

std::vector<Tokens> crossTokensOf(CacheSpec const& spec, Blocks const& blocks) {
  std::vector<Tokens> tokens;
  for (std::size_t i = 0; i < spec.groups.size(); ++i) {
    if (spec.groups[i].retention == Retention::Cross) tokens.push_back(blocks.tables[i].tokens);
  }
  return tokens;
}

std::optional<std::string> tokenDigestOf(Blocks const& blocks) {
  if (!blocks.tokenDigest) return std::nullopt;
  return std::string(blocks.tokenDigest->begin(), blocks.tokenDigest->end());
}

template <class Value>
bool bothGiveAndDiffer(std::optional<Value> const& ours, std::optional<Value> const& theirs) {
  return ours && theirs && ours != theirs;
}

template <class Message>
void describeInto(Message& message, CacheSpec const& spec, BlockAccess const& access) {
  message.id = access.id;
  message.tokens = access.blocks.tokens;
  message.crossTokens = crossTokensOf(spec, access.blocks);
  message.salt = access.blocks.salt;
  message.tokenHash = access.blocks.tokenHash;
  message.tokenDigest = tokenDigestOf(access.blocks);
  message.inputDigest = access.inputDigest;
}

std::optional<std::string> differenceOf(wire::Posting const& offered, wire::Fetch const& fetch) {
  if (fetch.tokens != offered.tokens) {
    return fmt::format("{} tokens were offered, and {} asked for", offered.tokens, fetch.tokens);
  }
  if (offered.crossTokens != fetch.crossTokens) {
    return fmt::format("{} cross-attention tokens were offered, and {} asked for", fmt::join(offered.crossTokens, ", "),
                       printable(fmt::format("{}", fmt::join(fetch.crossTokens, ", "))));
  }
  if (fetch.salt != offered.salt) return "the salts are not equal";
  if (fetch.inputDigest && fetch.inputDigest != offered.inputDigest) {
    return offered.inputDigest.empty()  ? "only the fetch has an input key"
           : fetch.inputDigest->empty() ? "only the offer has an input key"
                                        : "the input keys are not equal";
  }
  if (bothGiveAndDiffer(fetch.tokenDigest, offered.tokenDigest) ||
      bothGiveAndDiffer(fetch.tokenHash, offered.tokenHash)) {
    return "the tokens are not the same";
  }
  // Release 0.1.0 states its input key only inside its token hash.
  if (!fetch.inputDigest && !offered.inputDigest.empty() && !(fetch.tokenHash && offered.tokenHash)) {
    return "the offer has an input key, which kvferry 0.1.0 on the generation side can compare only if both sides "
           "give token ids";
  }
  return std::nullopt;
}

}  // namespace

void describeRequest(CacheSpec const& spec, BlockAccess const& wanted, wire::Fetch& fetch) {
  describeInto(fetch, spec, wanted);
}

wire::Posting describeOffer(CacheSpec const& spec, BlockAccess const& offered) {
  wire::Posting posting;
  describeInto(posting, spec, offered);
  return posting;
}

std::optional<Error> compareRequest(wire::Posting const& offered, wire::Fetch const& fetch) {
  auto const difference = differenceOf(offered, fetch);
  if (!difference) return std::nullopt;
  return makeError(ErrorCode::Mismatch, "the fetch of '{}' differs from its offer: {}", fetch.id, *difference);
}

bool vouchesFor(bool offerHasDigest, wire::Fetch const& fetch) {
  return offerHasDigest && fetch.tokenDigest && fetch.inputDigest;
}

std::optional<Error> checkGrant(BlockAccess const& wanted, wire::Grant const& grant) {
  if (grant.vouched.has_value() || wanted.inputDigest.empty()) return std::nullopt;
  return makeError(ErrorCode::Mismatch,
                   "the fetch of '{}' has an input key, which kvferry 0.1.0 does not always compare: upgrade the "
                   "context side",
                   wanted.id);
}

}  // namespace kvferry::detail::transceiver
