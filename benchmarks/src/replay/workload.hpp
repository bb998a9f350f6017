#pragma once

#include <optional>
#include <string>
#include <vector>

#include "harness/pattern.hpp"
#include "harness/process_group.hpp"
#include "kvferry/kv_cache_manager.hpp"
#include "replay/trace_options.hpp"

namespace kvferry::benchmarks {

struct TraceRequest {
  Duration arrival{};  ///< After the first request's.
  Tokens tokens = 0;

  /// A number for each run of Workload::runTokens tokens, equal where two prompts are. Empty if that is unknown.
  std::vector<TokenId> runs;

  friend bool operator==(TraceRequest const&, TraceRequest const&) = default;
};

/// How a trace was read, for the report.
struct TraceInfo {
  std::string shape;                 ///< Empty for the built-in workload.
  std::optional<Duration> timeUnit;  ///< If times were used, and were numbers.
  std::optional<Tokens> hashTokens;  ///< If prefixes were used.
  std::size_t skipped = 0;           ///< Requests with no prompt tokens.
};

struct Workload {
  Tokens runTokens = 512;
  std::vector<TraceRequest> requests;
  TraceInfo traceInfo;  ///< On rank 0 only.

  /// Chats of a few turns that share a system prompt. The same on every machine.
  static Workload builtIn(std::size_t count);

  /// Collective. Gives every rank the workload of rank 0, since a trace may be a pipe or lie on one host only.
  void broadcast(ProcessGroup& world);

  Tokens longest() const;
  Tokens totalTokens() const;
  bool hasPrefixes() const;

  /// Empty for a request with no `runs`.
  std::vector<TokenId> tokenIds(std::size_t number) const;

  /// Equal token ids give equal bytes, as they do in a model.
  RequestContent content(std::size_t number) const;
};

/// Reads a CSV or JSON lines trace, whose contents tell its shape. "-" is standard input.
/// Throws InvalidArgument, naming the line and the cause.
Workload readTrace(std::string const& file, TraceOptions const& options);

}  // namespace kvferry::benchmarks
