#include "service/prefix_search.hpp"

#include <algorithm>

#include "kvferry/detail/fail.hpp"

namespace kvferry::server {
namespace {

constexpr std::size_t kMostNodesAsked = 4;

}  // namespace

void PrefixSearch::start(Question question, Reply reply) {
  if (!question.ranks && directory_ == nullptr) {
    detail::fail(ErrorCode::InvalidArgument,
                 "give the `descriptors` of one node's ranks, or start the server with --directory");
  }
  auto const prompt = std::make_shared<Prompt const>(std::move(question.prompt));
  auto const cached =
      cache_.cachedTokens(prompt->tokens, {.salt = prompt->salt, .forFetch = true, .inputKey = prompt->inputKey});
  Search search{prompt,
                {prompt->salt, prompt->inputKey, cached, question.onlyLonger ? cached + 1 : 0},
                detail::deadlineAfter(Clock::now(), question.timeout),
                std::move(reply)};
  auto const key = ++lastKey_;
  if (question.ranks) {
    search.untried.push_back(std::move(*question.ranks));
    ask(key, search);
  } else {
    search.patience = reactor_.after(
        question.timeout, [this, key] { onHints(key, {.problem = "the directory did not answer in time"}); });
    directory_->find(prompt, search.options.minTokens, search.deadline,
                     [this, &reactor = reactor_, key](Directory::Hints hints) {
                       reactor.post([this, key, hints = std::move(hints)] { onHints(key, hints); });
                     });
  }
  searches_.emplace(key, std::move(search));
}

void PrefixSearch::onHints(std::uint64_t key, Directory::Hints hints) {
  auto const entry = searches_.find(key);
  if (entry == searches_.end() || !entry->second.patience) return;
  entry->second.patience.reset();
  hints.nodes.resize(std::min(hints.nodes.size(), kMostNodesAsked));
  entry->second.untried.assign(hints.nodes.rbegin(), hints.nodes.rend());
  onAnswer(key, {.reason = std::move(hints.problem)});
}

void PrefixSearch::ask(std::uint64_t key, Search& search) {
  auto ranks = std::move(search.untried.back());
  search.untried.pop_back();
  // A node that hangs must leave time for the next.
  search.options.timeout = std::max((search.deadline - Clock::now()) / (search.untried.empty() ? 1 : 2), Duration(1));
  transceiver_.lookup(search.prompt->tokens, std::move(ranks), search.options,
                      [this, &reactor = reactor_, key](Lookup answer) {
                        reactor.post([this, key, answer = std::move(answer)] { onAnswer(key, answer); });
                      });
}

void PrefixSearch::onAnswer(std::uint64_t key, Lookup answer) {
  auto& search = searches_.at(key);
  while (answer.tokens == 0 && !search.untried.empty()) {
    try {
      return ask(key, search);
    } catch (Error const& error) {
      answer.reason = error.what();
    }
  }
  answer.cachedTokens = search.options.cachedTokens;
  searches_.extract(key).mapped().reply(answer);
}

}  // namespace kvferry::server
