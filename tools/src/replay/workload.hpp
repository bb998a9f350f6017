#pragma once

#include <cstdint>
#include <limits>
#include <string>
#include <vector>

#include "harness/job.hpp"
#include "harness/pattern.hpp"
#include "kvferry/kv_cache_manager.hpp"

namespace kvferry::tools {

struct TraceRequest {
  Duration arrival{};  ///< After the first request's.
  Tokens tokens = 0;

  /// A number for each run of Workload::runTokens tokens, equal where two prompts are. Empty if that is unknown.
  std::vector<TokenId> runs;

  friend bool operator==(TraceRequest const&, TraceRequest const&) = default;
};

struct Workload {
  Tokens runTokens = 512;
  std::vector<TraceRequest> requests;

  /// Chats of a few turns that share a system prompt. The same on every machine.
  static Workload builtIn(std::size_t count);

  /// Collective. Gives every rank the workload of rank 0, since a trace may be a pipe or lie on one host only.
  void broadcast(Job& job);

  Tokens longest() const;
  Tokens totalTokens() const;
  bool hasPrefixes() const;

  /// Empty for a request with no `runs`.
  std::vector<TokenId> tokenIds(std::size_t number) const;

  /// Equal token ids give equal bytes, as they do in a model.
  Content content(std::size_t number) const;
};

struct TraceOptions {
  std::size_t limit = std::numeric_limits<std::size_t>::max();  ///< Later rows are not looked at.
  Tokens runTokens = 512;                                       ///< What one of `hash_ids` stands for.
  bool needsTimes = false;
};

/// Reads an Azure CSV or a Mooncake JSONL trace, told apart by their contents. "-" is standard input.
/// Throws InvalidArgument, naming the line and the cause.
Workload readTrace(std::string const& file, TraceOptions const& options);

}  // namespace kvferry::tools
