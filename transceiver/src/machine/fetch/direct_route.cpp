#include "machine/fetch/direct_route.hpp"

#include <algorithm>

#include "kvferry/detail/fail.hpp"
#include "machine/request_check.hpp"

namespace kvferry::detail::transceiver {

/// Whatever is amiss with a posting is left to the sender, whose refusal names it.
std::optional<wire::Grant> DirectRoute::readBoard(SourceFetch& source, wire::Fetch& fetch) {
  auto const place = mapping_->board.read(fetch.id, record_);
  if (!place) return std::nullopt;
  wire::Posting posting;
  try {
    posting = wire::decodePosting(record_);
  } catch (Error const&) {
    return std::nullopt;
  }
  if (posting.id != fetch.id || compareRequest(posting, fetch)) return std::nullopt;
  fetch.posted = place->epoch;
  source.posted = place;
  source.board = mapping_->board;
  source.payload = std::move(posting.payload);
  return wire::Grant{.attempt = fetch.attempt,
                     .ready = std::vector(mapping_->layout.spec.layers, posting.tokens),
                     .tables = std::move(posting.tables),
                     .segmentEnd = posting.segmentEnd,
                     .vouched = vouchesFor(posting.tokenDigest.has_value(), fetch)};
}

void DirectRoute::onGrant(SourceFetch& source, wire::Grant& grant) {
  source.segments.emplace(source.cutter);
  auto const end = grant.segmentEnd.value_or(source.fetch.request.access->blocks.tokens);
  wire::Segment first{grant.attempt, end, std::move(grant.tables)};
  onSegment(source, first);
}

void DirectRoute::onSegment(SourceFetch& source, wire::Segment& segment) {
  auto const& access = *source.fetch.request.access;
  try {
    source.segments->add(mapping_->layout, {access.blocks.tokens, std::move(segment.tables)}, segment.end);
  } catch (Error const& error) {
    fail(ErrorCode::Protocol, "the sender's block tables for '{}' are unusable: {}", access.id, error.what());
  }
}

bool DirectRoute::reserve(Job& job) {
  constexpr unsigned kMaxJobs = 256;
  job.stages = kDirectStages;
  job.mapping = mapping_;
  return jobs_ < kMaxJobs && jobBytes_ < mapping_->pieceBytes * mapping_->depth * mapping_->lanes;
}

Bytes DirectRoute::cut(SourceFetch& source, Job& job) {
  if (auto const bytes = cutSlice(source, job)) return *bytes;
  return source.segments->cut(source.cutter, mapping_->pieceBytes, source.ready, job);
}

/// Nothing if the piece should go by layers: because the caller waits for them, or the sender is making them one by
/// one.
std::optional<Bytes> DirectRoute::cutSlice(SourceFetch& source, Job& job) {
  auto const step = mapping_->sliceTokens;
  if (step == 0 || source.fetch.byLayer || source.plan.boxes.empty()) return std::nullopt;
  auto const first = std::ranges::min(source.plan.boxes, {}, [](Box const& box) { return box.tokens.start; });
  auto& end = source.sliceEnd = std::max(source.sliceEnd, (first.tokens.start / step + 1) * step);
  for (auto const ready = std::ranges::min(source.ready); end < ready; end += step) {
    sliceEnds_.assign(source.ready.size(), end);
    auto const bytes = source.segments->cut(source.cutter, mapping_->pieceBytes, sliceEnds_, job);
    if (bytes != 0 || end > source.segments->end()) return bytes;
  }
  return std::nullopt;
}

void DirectRoute::launch(Job job) {
  if (job.checksum) context_.actions.send(job.connection, wire::ChecksumRequest{job.attempt, job.tag, job.boxes});
  context_.actions.start(std::move(job));
}

}  // namespace kvferry::detail::transceiver
