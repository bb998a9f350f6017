#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "kvferry/blocks.hpp"
#include "kvferry/layout.hpp"

namespace kvferry {

class Sequence;

/// The largest batch.
struct StepLimits {
  std::uint32_t requests = 0;
  Tokens stepTokens = 0;      ///< Computed in one step, over all its requests.
  Tokens sequenceTokens = 0;  ///< In one request.
  Tokens crossTokens = 0;     ///< In one request's input to Cross groups.
};

enum class RequestType : std::int32_t { Padding = -1, Context = 0, Generation = 1 };

/// One request's part in a step: it computes `newTokens` tokens that follow `pastTokens`.
struct StepRequest {
  RequestType type = RequestType::Generation;
  Tokens pastTokens = 0;
  Tokens newTokens = 1;

  /// Give one of these: a sequence, or an engine's own tables, one for each group.
  Sequence const* sequence = nullptr;
  std::span<BlockTable const> tables;

  /// With `tables`, under CP without interleaving: the tokens that were divided. Later ones go to the last CP rank.
  Tokens promptTokens = 0;
};

struct StepCounts {
  std::int32_t requests = 0;
  std::int32_t contextRequests = 0;
  std::int32_t tokens = 0;
};

/// Arrays in the layout's memory, with entries in the order of the step's requests. They are padded to the limits, so a
/// kernel launched for the largest batch can run for any.
struct StepArrays {
  struct Group {
    /// Request r's table starts at blockTables + r × tableStride and has `tableWidth` entries, padded with kNoBlock.
    BlockId const* blockTables = nullptr;
    std::uint32_t tableWidth = 0;

    /// For each token: block id × block size + position in the block. It is -1 for padding, for another CP rank's
    /// token, and in State and Cross groups. A pooled group counts in cells, and only a cell's last token has its slot.
    std::int64_t const* slotMapping = nullptr;
  };

  StepCounts const* counts = nullptr;
  RequestType const* requestTypes = nullptr;
  std::int32_t const* sequenceLengths = nullptr;  ///< For each request: past and new tokens. Padded with 0.
  std::int32_t const* crossLengths = nullptr;     ///< For each request: the tokens of its Cross input. Padded with 0.
  std::int32_t const* tokenStarts = nullptr;      ///< Request r has the step's tokens from entry r up to entry r + 1.
  std::int32_t const* positions = nullptr;        ///< For each token: its place in its request. Padded with 0.
  std::uint32_t tableStride = 0;
  std::vector<Group> groups;
};

/// What a model's kernels need to know about a step. The arrays are allocated once and never move, so a CUDA graph that
/// was captured over them keeps working. For one thread at a time.
class RuntimeBuffers {
 public:
  /// Starts with an empty batch.
  RuntimeBuffers(Layout const& layout, StepLimits const& limits);
  RuntimeBuffers(RuntimeBuffers&&) noexcept;
  RuntimeBuffers& operator=(RuntimeBuffers&&) noexcept;
  ~RuntimeBuffers();

  StepArrays const& arrays() const;

  /// Refills the arrays, and allocates nothing. On a GPU that is one upload queued on `stream`, which must be the one
  /// that reads them and must not be capturing. It waits only if the four uploads before it are all still queued.
  /// Throws InvalidArgument, leaving the arrays as they were, for a batch past the limits, or a new token that has
  /// no block or that its sequence has computed already.
  StepCounts prepareStep(std::span<StepRequest const> requests, CudaStream stream = nullptr);

 private:
  class Impl;
  Impl& impl() const;

  std::unique_ptr<Impl> impl_;
};

}  // namespace kvferry
