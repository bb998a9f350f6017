// The memory is 64-bit words: the number of slots; a key for each, which is a hash of its id; and the slots, of equal
// size. A slot is its epoch, which is 0 while it has no posting, the record's length, and the record.

#include "machine/offer_board.hpp"

#include <algorithm>
#include <atomic>
#include <cstring>

#include "kvferry/detail/rounding.hpp"

namespace kvferry::detail::transceiver {
namespace {

constexpr std::size_t kBoardWord = sizeof(std::uint64_t);
constexpr std::size_t kWordsBeforeRecord = 2;

/// The other side may write at any time, so every access is atomic.
class BoardWords {
 public:
  explicit BoardWords(std::span<std::byte const> memory)
      : words_(reinterpret_cast<std::uint64_t*>(const_cast<std::byte*>(memory.data())), memory.size() / kBoardWord) {
    auto const claimed = words_.empty() ? 0 : at(0).load(std::memory_order_relaxed);
    if (claimed == 0 || claimed > (words_.size() - 1) / (1 + kWordsBeforeRecord)) return;
    slots_ = claimed;
    slotWords_ = (words_.size() - 1) / slots_ - 1;
  }

  std::size_t slots() const { return slots_; }
  Bytes recordBytes() const { return (slotWords_ - kWordsBeforeRecord) * kBoardWord; }

  std::atomic_ref<std::uint64_t> at(std::size_t index) const { return std::atomic_ref(words_[index]); }
  auto key(std::size_t slot) const { return at(1 + slot); }
  auto epoch(std::size_t slot) const { return at(startOf(slot)); }
  auto length(std::size_t slot) const { return at(startOf(slot) + 1); }
  auto record(std::size_t slot, Bytes offset) const {
    return at(startOf(slot) + kWordsBeforeRecord + offset / kBoardWord);
  }

 private:
  std::size_t startOf(std::size_t slot) const { return 1 + slots_ + slot * slotWords_; }

  std::span<std::uint64_t> words_;
  std::size_t slots_ = 0;
  std::size_t slotWords_ = 0;
};

/// FNV-1a.
std::uint64_t boardKeyOf(std::string_view id) {
  std::uint64_t hash = 0xCBF29CE484222325;
  for (auto const letter : id) hash = (hash ^ static_cast<std::uint8_t>(letter)) * 0x100000001B3;
  return hash;
}

}  // namespace

Bytes OfferBoard::bytesFor(std::uint32_t slots, Bytes recordBytes) {
  return kBoardWord * (1 + slots * (1 + kWordsBeforeRecord + divideUp(recordBytes, Bytes{kBoardWord})));
}

OfferBoard::OfferBoard(std::span<std::byte> memory, std::uint32_t slots) : memory_(memory) {
  BoardWords(memory_).at(0).store(slots);
  while (slots != 0) free_.push_back(--slots);
}

OfferBoard::Posted OfferBoard::post(std::string_view id, std::span<std::uint8_t const> record) {
  BoardWords const words(memory_);
  if (isFull() || record.size() > words.recordBytes()) return {};
  auto const slot = free_.back();
  Posted posted(new BoardPlace{slot, ++lastEpoch_}, {this});
  free_.pop_back();
  for (std::size_t at = 0; at < record.size(); at += kBoardWord) {
    std::uint64_t word = 0;
    std::memcpy(&word, &record[at], std::min(kBoardWord, record.size() - at));
    words.record(slot, at).store(word, std::memory_order_relaxed);
  }
  words.length(slot).store(record.size(), std::memory_order_relaxed);
  words.key(slot).store(boardKeyOf(id), std::memory_order_relaxed);
  words.epoch(slot).store(posted->epoch, std::memory_order_release);
  return posted;
}

void OfferBoard::Withdraw::operator()(BoardPlace* place) const {
  BoardWords const words(board->memory_);
  words.epoch(place->slot).store(0);
  // Whoever sees a later write, to the slot or to the blocks, also sees that the epoch has gone.
  std::atomic_thread_fence(std::memory_order_seq_cst);
  words.key(place->slot).store(0, std::memory_order_relaxed);
  board->free_.push_back(place->slot);
  delete place;
}

std::optional<BoardPlace> BoardView::read(std::string_view id, std::vector<std::uint8_t>& record) const {
  BoardWords const words(memory_);
  auto const key = boardKeyOf(id);
  std::uint32_t slot = 0;
  while (slot < words.slots() && words.key(slot).load(std::memory_order_relaxed) != key) ++slot;
  if (slot == words.slots()) return std::nullopt;
  BoardPlace const place{slot, words.epoch(slot).load(std::memory_order_acquire)};
  auto const length = words.length(slot).load(std::memory_order_relaxed);
  if (place.epoch == 0 || length > words.recordBytes()) return std::nullopt;
  record.resize(roundUp(length, Bytes{kBoardWord}));
  for (std::size_t at = 0; at < length; at += kBoardWord) {
    auto const word = words.record(slot, at).load(std::memory_order_relaxed);
    std::memcpy(&record[at], &word, kBoardWord);
  }
  record.resize(length);
  return stillHas(place) ? std::optional(place) : std::nullopt;
}

bool BoardView::stillHas(BoardPlace place) const {
  std::atomic_thread_fence(std::memory_order_seq_cst);
  BoardWords const words(memory_);
  return place.slot < words.slots() && words.epoch(place.slot).load() == place.epoch;
}

}  // namespace kvferry::detail::transceiver
