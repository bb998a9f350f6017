#include <algorithm>
#include <array>

#include "tcp/framing.hpp"
#include "transceiver/fuzz/targets.hpp"

namespace kvferry::fuzz {
namespace {

using namespace detail;
using transport::tcp::ChunkHeader;

constexpr Bytes kSlotBytes = 40;

/// An input is a list of steps: one of these, and two bytes. A header's are its tag and length, which get the right
/// CRC. Raw bytes are as many as the first says, and reads take at most as many as the second.
enum class ReaderStep : char { Post, Header, Raw, Count };

/// Its slot is an allocation of its own, so that the sanitizer sees a write past it.
struct Receive final : WireCompletion {
  void onWireDone(Bytes bytes, std::optional<Error> const& error) override {
    require(!done && bytes <= kSlotBytes, "a receive ended twice, or with more than its slot");
    done = true;
    succeeded = !error;
  }

  std::vector<std::byte> slot = std::vector<std::byte>(kSlotBytes);
  bool done = false;
  bool succeeded = false;
};

std::string readerStep(ReaderStep kind, char first = 0, char second = 0) {
  return {static_cast<char>(kind), first, second};
}

}  // namespace

bool runFraming(std::string_view input) {
  transport::Completions completions;
  transport::tcp::ChunkReader reader(completions);
  std::deque<Receive> receives;
  std::string socket;
  std::size_t longestRead = 1;
  try {
    while (input.size() >= 3) {
      auto const head = fuzz::bytesOf(input.substr(0, 3));
      input.remove_prefix(3);
      auto const kind = static_cast<ReaderStep>(head[0] % static_cast<unsigned>(ReaderStep::Count));
      if (kind == ReaderStep::Post) {
        auto& receive = receives.emplace_back();
        reader.post(receives.size() - 1, {receive.slot.data(), kSlotBytes}, receive);
      } else if (kind == ReaderStep::Header) {
        auto const header = ChunkHeader::of(head[1], head[2]);
        socket.append(reinterpret_cast<char const*>(&header), sizeof header);
      } else {
        socket += input.substr(0, head[1]);
        input.remove_prefix(std::min<std::size_t>(head[1], input.size()));
        longestRead = 1 + head[2];
      }
      while (!socket.empty() && !reader.space()[1].empty()) {
        std::size_t count = 0;
        for (auto const part : reader.space()) {
          count += socket.copy(reinterpret_cast<char*>(part.data()), std::min(part.size(), longestRead - count), count);
        }
        socket.erase(0, count);
        reader.received(count);
      }
    }
  } catch (Error const& error) {
    if (error.code() != ErrorCode::Corrupt && error.code() != ErrorCode::Protocol) throw;
  }
  reader.failReceives({ErrorCode::PeerLost, "the input has ended"});
  completions.deliver();
  require(std::ranges::all_of(receives, &Receive::done), "a receive never ended");
  return !receives.empty() && std::ranges::all_of(receives, &Receive::succeeded);
}

std::vector<std::string> framingSeeds() {
  using enum ReaderStep;
  auto const chunk = [](char tag, char size) {
    return readerStep(Header, tag, size) + readerStep(Raw, size, 20) + std::string(size, 'x');
  };
  return {readerStep(Post) + readerStep(Post) + chunk(1, 40) + chunk(0, 1),
          chunk(1, 0) + chunk(0, 33) + readerStep(Post) + readerStep(Post)};
}

}  // namespace kvferry::fuzz
