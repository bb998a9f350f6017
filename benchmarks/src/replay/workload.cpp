#include "replay/workload.hpp"

#include <algorithm>
#include <array>

namespace kvferry::benchmarks {
namespace {

/// The size of one broadcast, far below the control channel's limits.
constexpr std::size_t kWordsAtOnce = 1U << 20U;

}  // namespace

Workload Workload::builtIn(std::size_t count) {
  constexpr Tokens kLongestChat = 4096;
  constexpr TokenId kSystemPrompt = 0;
  Workload workload{.runTokens = 128};
  std::array<TraceRequest, 4> chats;
  TokenId nextRun = kSystemPrompt + 1;
  for (std::size_t number = 0; number < count; ++number) {
    auto const random = combineKeys(0, number);
    auto& chat = chats[random % chats.size()];
    Tokens const turn = 100 + (random >> 8U) % 1400;
    if (chat.tokens == 0 || chat.tokens + turn > kLongestChat) {
      chat = {.tokens = 2 * workload.runTokens, .runs = {kSystemPrompt, kSystemPrompt}};
    }
    chat.runs.resize(chat.tokens / workload.runTokens);
    chat.tokens += turn;
    while (chat.runs.size() * workload.runTokens < chat.tokens) chat.runs.push_back(nextRun++);
    chat.arrival = number * std::chrono::milliseconds(100);
    workload.requests.push_back(chat);
  }
  return workload;
}

void Workload::broadcast(ProcessGroup& world) {
  std::vector<std::int64_t> words{static_cast<std::int64_t>(runTokens)};
  for (auto const& request : requests) {
    words.insert(words.end(),
                 {request.arrival.count(), static_cast<std::int64_t>(request.tokens), std::ssize(request.runs)});
    words.insert(words.end(), request.runs.begin(), request.runs.end());
  }
  words.resize(unpack<std::size_t>(world.broadcast(pack(words.size()))));
  for (auto next = words.begin(); next != words.end(); world.barrier()) {
    auto const end = next + std::min<std::ptrdiff_t>(kWordsAtOnce, words.end() - next);
    next = std::ranges::copy(unpackAll<std::int64_t>(world.broadcast(packAll(std::vector(next, end)))), next).out;
  }

  runTokens = static_cast<Tokens>(words.front());
  requests.clear();
  for (auto next = words.begin() + 1; next != words.end(); next += 3 + next[2]) {
    requests.push_back({Duration(next[0]), static_cast<Tokens>(next[1]), {next + 3, next + 3 + next[2]}});
  }
}

Tokens Workload::longest() const { return std::ranges::max_element(requests, {}, &TraceRequest::tokens)->tokens; }

Tokens Workload::totalTokens() const {
  Tokens total = 0;
  for (auto const& request : requests) total += request.tokens;
  return total;
}

bool Workload::hasPrefixes() const {
  return std::ranges::any_of(requests, [](TraceRequest const& request) { return !request.runs.empty(); });
}

std::vector<TokenId> Workload::tokenIds(std::size_t number) const {
  auto const& request = requests.at(number);
  std::vector<TokenId> ids(request.runs.empty() ? 0 : request.tokens);
  for (std::size_t token = 0; token < ids.size(); ++token) ids[token] = request.runs.at(token / runTokens);
  return ids;
}

RequestContent Workload::content(std::size_t number) const {
  RequestContent content{.seed = combineKeys(1, number), .runTokens = runTokens};
  for (auto const run : requests.at(number).runs) content.runs.push_back(combineKeys(2, run));
  return content;
}

}  // namespace kvferry::benchmarks
