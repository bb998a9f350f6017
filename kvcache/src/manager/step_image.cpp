#include "manager/step_image.hpp"

#include <algorithm>

#include "kvferry/detail/checked.hpp"
#include "kvferry/detail/rounding.hpp"
#include "manager/cache.hpp"

namespace kvferry::detail::kvcache {
namespace {

constexpr Bytes kAlignment = 256;
constexpr std::uint64_t kMaxTableEntries = std::uint64_t{1} << 30U;

std::uint32_t tableWidth(Layout const& layout, std::uint32_t group, StepLimits const& limits) {
  auto const& spec = layout.spec.groups[group];
  if (spec.retention == Retention::State) return 1;
  Tokens const tokens = spec.retention == Retention::Cross ? limits.crossTokens : limits.sequenceTokens;
  // Without interleaving, CP's last rank takes all the tokens that follow a short prompt.
  if (layout.topology.cpInterleave == 0) {
    return static_cast<std::uint32_t>(divideUp<Tokens>(tokens, tokensInBlock(layout, group)));
  }
  return TableMap(layout, group, tokens).entriesFor(tokens);
}

}  // namespace

StepFormat::StepFormat(Layout layout, StepLimits const& limits) : layout_(std::move(layout)), limits_(limits) {
  layout_.validate();
  layout_.owner.reset();
  requireWithin("the limit on requests", limits.requests, 1, kMaxTokens);
  requireWithin("the limit on stepTokens", limits.stepTokens, 1, kMaxTokens);
  requireWithin("the limit on sequenceTokens", limits.sequenceTokens, 1, kMaxTokens);
  requireWithin("the limit on crossTokens", limits.crossTokens, 0, kMaxTokens);

  Bytes end = sizeof(StepCounts);
  auto const place = [&](Bytes size) {
    Bytes const offset = roundUp(end, kAlignment);
    end = offset + size;
    return offset;
  };
  Bytes const perRequest = limits.requests * sizeof(std::int32_t);
  types_ = place(perRequest);
  lengths_ = place(perRequest);
  crossLengths_ = place(perRequest);
  starts_ = place(perRequest + sizeof(std::int32_t));
  positions_ = place(limits.stepTokens * sizeof(std::int32_t));
  for (std::uint32_t g = 0; g < layout_.groups.size(); ++g) {
    groups_.push_back({place(limits.stepTokens * sizeof(std::int64_t)), tableStride_, tableWidth(layout_, g, limits)});
    tableStride_ += groups_.back().width;
    if (std::uint64_t{tableStride_} * limits.requests > kMaxTableEntries) {
      fail(ErrorCode::InvalidArgument, "tables for {} requests of {} tokens would have over {} entries",
           limits.requests, limits.sequenceTokens, kMaxTableEntries);
    }
  }
  tables_ = place(0);
}

StepArrays StepFormat::arraysAt(std::byte const* base) const {
  auto const numbers = [&](Bytes offset) { return reinterpret_cast<std::int32_t const*>(base + offset); };
  StepArrays arrays{.counts = reinterpret_cast<StepCounts const*>(base),
                    .requestTypes = reinterpret_cast<RequestType const*>(base + types_),
                    .sequenceLengths = numbers(lengths_),
                    .crossLengths = numbers(crossLengths_),
                    .tokenStarts = numbers(starts_),
                    .positions = numbers(positions_),
                    .tableStride = tableStride_};
  for (auto const& group : groups_) {
    arrays.groups.push_back(
        {numbers(tables_) + group.column, group.width, reinterpret_cast<std::int64_t const*>(base + group.slots)});
  }
  return arrays;
}

StepImage::StepImage(StepFormat const& format, Memory destination)
    : format_(&format),
      memory_(Allocation::plain(Memory::host(), format.size(), destination)),
      written_(format.limits_.requests * format.groups_.size()) {
  std::fill_n(memory_->data(), format.tables_, std::byte{0});
  std::fill_n(at<BlockId>(format.tables_), std::size_t{format.limits_.requests} * format.tableStride_, kNoBlock);
  write({});
}

StepCounts StepImage::write(std::span<StepRequest const> requests) {
  auto const& limits = format_->limits_;
  if (requests.size() > limits.requests) {
    fail(ErrorCode::InvalidArgument, "the step has {} requests, but the limit is {}", requests.size(), limits.requests);
  }
  StepCounts counts{.requests = static_cast<std::int32_t>(requests.size())};
  Tokens tokens = 0;
  for (std::size_t i = 0; i < requests.size(); ++i) {
    auto const& request = requests[i];
    writeRequest({i, tokens, request.pastTokens, request.newTokens}, request);
    tokens += request.newTokens;
    counts.contextRequests += request.type == RequestType::Context ? 1 : 0;
  }
  counts.tokens = static_cast<std::int32_t>(tokens);
  pad(requests.size(), tokens);
  *at<StepCounts>(0) = counts;
  return counts;
}

void StepImage::writeRequest(Row const& row, StepRequest const& request) {
  auto const& limits = format_->limits_;
  if (request.type != RequestType::Context && request.type != RequestType::Generation) {
    fail(ErrorCode::InvalidArgument, "request {} is neither a context nor a generation request", row.index);
  }
  if (row.newTokens == 0) fail(ErrorCode::InvalidArgument, "request {} has no new tokens", row.index);
  if (row.newTokens > limits.stepTokens - row.firstToken) {
    fail(ErrorCode::InvalidArgument, "request {} takes the step past its limit of {} tokens", row.index,
         limits.stepTokens);
  }
  if (row.pastTokens > limits.sequenceTokens || row.newTokens > limits.sequenceTokens - row.pastTokens) {
    fail(ErrorCode::InvalidArgument, "request {} has {} + {} tokens, but the limit is {}", row.index, row.pastTokens,
         row.newTokens, limits.sequenceTokens);
  }
  if ((request.sequence == nullptr) == request.tables.empty()) {
    fail(ErrorCode::InvalidArgument, "request {} needs either a sequence or block tables", row.index);
  }
  Tokens const length = row.pastTokens + row.newTokens;
  at<RequestType>(format_->types_)[row.index] = request.type;
  at<std::int32_t>(format_->lengths_)[row.index] = static_cast<std::int32_t>(length);
  at<std::int32_t>(format_->starts_)[row.index] = static_cast<std::int32_t>(row.firstToken);
  auto* const positions = at<std::int32_t>(format_->positions_) + row.firstToken;
  for (Tokens i = 0; i < row.newTokens; ++i) positions[i] = static_cast<std::int32_t>(row.pastTokens + i);

  if (request.sequence == nullptr) {
    writeGroups(row, request.tables, request.promptTokens);
    return;
  }
  auto& sequence = SequenceAccess::stateOf(*request.sequence);
  Lock const call(sequence.calls);
  Lock const accounts(sequence.cache->accounts());
  if (row.pastTokens < sequence.computed || length > sequence.tokens) {
    fail(ErrorCode::InvalidArgument,
         "request {} computes tokens {} to {}, but its sequence has only those from {} to {} left to compute",
         row.index, row.pastTokens, length, sequence.computed, sequence.tokens);
  }
  writeGroups(row, sequence.tables, sequence.promptTokens);
}

void StepImage::writeGroups(Row const& row, std::span<BlockTable const> tables, Tokens promptTokens) {
  auto const& layout = format_->layout_;
  if (tables.size() != layout.groups.size()) {
    fail(ErrorCode::InvalidArgument, "request {} has {} block tables, but the model has {} groups", row.index,
         tables.size(), layout.groups.size());
  }
  bool const needsPrompt = layout.topology.cp > 1 && layout.topology.cpInterleave == 0;
  if (promptTokens > kMaxTokens || (needsPrompt && promptTokens == 0)) {
    fail(ErrorCode::InvalidArgument, "request {} needs the promptTokens that CP divided, not {}", row.index,
         promptTokens);
  }
  Tokens crossTokens = 0;
  for (std::uint32_t g = 0; g < tables.size(); ++g) {
    if (layout.spec.groups[g].retention == Retention::Cross) crossTokens = std::max(crossTokens, tables[g].tokens);
    if (crossTokens > format_->limits_.crossTokens) {
      fail(ErrorCode::InvalidArgument, "request {} has {} cross tokens, but the limit is {}", row.index, crossTokens,
           format_->limits_.crossTokens);
    }
    writeTable(row.index, g, tables[g]);
    writeSlots(row, g, tables[g], promptTokens);
  }
  at<std::int32_t>(format_->crossLengths_)[row.index] = static_cast<std::int32_t>(crossTokens);
}

void StepImage::writeTable(std::size_t row, std::uint32_t group, BlockTable const& table) {
  auto const& place = format_->groups_[group];
  // Entries past the limit on a sequence's length belong to tokens that no step can reach.
  std::uint32_t const first = std::min(table.firstBlock, place.width);
  auto const ids = std::span(table.ids).first(std::min<std::size_t>(table.ids.size(), place.width - first));
  std::uint32_t const blocks = format_->layout_.groups[group].blocks;
  auto const bad =
      std::ranges::find_if(ids, [&](BlockId id) { return id != kNoBlock && static_cast<std::uint32_t>(id) >= blocks; });
  if (bad != ids.end()) {
    fail(ErrorCode::InvalidArgument, "request {} has block {} in group '{}', which has {} blocks", row, *bad,
         printable(format_->layout_.spec.groups[group].name), blocks);
  }

  BlockId* const entries = at<BlockId>(format_->tables_) + row * format_->tableStride_ + place.column;
  auto const end = static_cast<std::uint32_t>(first + ids.size());
  std::uint32_t const before = std::exchange(written_[row * format_->groups_.size() + group], end);
  std::fill_n(entries, first, kNoBlock);
  std::ranges::copy(ids, entries + first);
  std::fill(entries + end, entries + std::max(end, before), kNoBlock);
}

void StepImage::writeSlots(Row const& row, std::uint32_t group, BlockTable const& table, Tokens promptTokens) {
  auto const& layout = format_->layout_;
  auto const& spec = layout.spec.groups[group];
  std::uint32_t const blockSize = layout.groups[group].blockSize;
  auto const blockAt = [&](std::uint32_t entry, Tokens token) {
    std::size_t const index = std::size_t{entry} - table.firstBlock;
    if (entry >= table.firstBlock && index < table.ids.size() && table.ids[index] != kNoBlock) return table.ids[index];
    fail(ErrorCode::InvalidArgument, "request {} has no block for token {} in group '{}'", row.index, token,
         printable(spec.name));
  };

  auto* const slots = at<std::int64_t>(format_->groups_[group].slots) + row.firstToken;
  std::fill_n(slots, row.newTokens, -1);
  if (spec.retention == Retention::State) blockAt(0, row.pastTokens);
  if (!followsTokens(spec)) return;

  TableMap const map(layout, group, promptTokens);
  std::uint32_t position = map.position(row.pastTokens);
  for (Tokens i = 0; i < row.newTokens; ++i) {
    if (map.position(row.pastTokens + i + 1) == position) continue;
    std::uint32_t const cell = position++ / spec.tokensPerCell;
    if (position % spec.tokensPerCell != 0) continue;
    slots[i] = std::int64_t{blockAt(cell / blockSize, row.pastTokens + i)} * blockSize + cell % blockSize;
  }
}

void StepImage::pad(std::size_t requests, Tokens tokens) {
  auto const& limits = format_->limits_;
  std::size_t const rows = limits.requests - requests;
  std::fill_n(at<RequestType>(format_->types_) + requests, rows, RequestType::Padding);
  std::fill_n(at<std::int32_t>(format_->lengths_) + requests, rows, 0);
  std::fill_n(at<std::int32_t>(format_->crossLengths_) + requests, rows, 0);
  std::fill_n(at<std::int32_t>(format_->starts_) + requests, rows + 1, static_cast<std::int32_t>(tokens));
  std::fill_n(at<std::int32_t>(format_->positions_) + tokens, limits.stepTokens - tokens, 0);
  for (std::uint32_t g = 0; g < format_->groups_.size(); ++g) {
    std::fill_n(at<std::int64_t>(format_->groups_[g].slots) + tokens, limits.stepTokens - tokens, -1);
    for (std::size_t row = requests; row < limits.requests; ++row) writeTable(row, g, {});
  }
}

}  // namespace kvferry::detail::kvcache
