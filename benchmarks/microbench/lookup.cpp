#include <fmt/core.h>

#include <algorithm>
#include <numeric>
#include <thread>

#include "benchmarks.hpp"
#include "kvferry/detail/fail.hpp"
#include "kvferry/transceiver.hpp"

namespace kvferry::benchmarks {

void lookup() {
  constexpr Tokens kLongest = 327'680;
  constexpr std::size_t kRepeats = 201;

  // The cost does not depend on the size of a block's contents.
  auto const spec = CacheSpec::attention(1, 1, 4, KvDtype::Fp16);
  KvCacheManager holder(spec, {.tokens = 3 * kLongest});
  KvCacheManager const empty(spec, {.tokens = 16});
  Transceiver peer(holder.layout(), {.path = Path::Tcp});
  Transceiver asker(empty.layout(), {.path = Path::Tcp});
  peer.servePrefixes(holder.prefixes());
  std::vector<TokenId> prompt(kLongest);
  std::iota(prompt.begin(), prompt.end(), 0);
  holder.allocate(prompt).markComputed();

  fmt::print("{:>8}  {:>10}  {:>10}\n", "Tokens", "Median, us", "p90, us");
  for (Tokens const tokens : {Tokens{16}, kLongest / 10, kLongest}) {
    std::vector<double> times;
    while (times.size() < kRepeats) {
      auto const began = Clock::now();
      auto const found =
          asker.lookup(std::span(prompt).first(tokens), {peer.descriptor()}, {.timeout = std::chrono::seconds(10)});
      times.push_back(std::chrono::duration<double, std::micro>(Clock::now() - began).count());
      if (found.tokens != tokens)
        detail::fail(ErrorCode::Internal, "{} of {} tokens were found. {}", found.tokens, tokens, found.reason);
      asker.release(*found.ticket);
      while (holder.stats().blocks.pinned != 0) std::this_thread::sleep_for(std::chrono::microseconds(100));
    }
    std::ranges::sort(times);
    fmt::print("{:>8}  {:>10.0f}  {:>10.0f}\n", tokens, times[kRepeats / 2], times[kRepeats * 9 / 10]);
  }
}

}  // namespace kvferry::benchmarks
