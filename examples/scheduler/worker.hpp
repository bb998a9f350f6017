#pragma once

#include <algorithm>
#include <kvferry/kvferry.hpp>
#include <list>
#include <optional>
#include <string>

#include "model.hpp"

struct Request {
  std::string id;
  toy::Text text;  ///< The prompt, and then what is generated.
  std::size_t finalLength = 0;
};

/// A request that holds blocks.
struct Job {
  Request request;
  kvferry::Sequence sequence;
  std::optional<kvferry::Transfer> stream;  ///< An offer that is sent while the prompt runs.
  kvferry::TokenId next = 0;                ///< From the job's latest step.
};

/// One rank: its cache, its transceiver and its model.
class Worker {
 public:
  static constexpr std::uint32_t kMaxBatch = 8;
  static constexpr kvferry::Tokens kStepTokens = 64;

  kvferry::KvCacheManager cache{toy::spec(), {.memory = "host", .tokens = 2048}};
  kvferry::Transceiver node{cache.layout(), {.listen = "127.0.0.1:0"}};
  kvferry::RuntimeBuffers buffers{cache.layout(),
                                  {.requests = kMaxBatch, .stepTokens = kStepTokens, .sequenceTokens = 1024}};

  /// Empty if the cache has no room at present.
  kvferry::Sequence tryAllocate(Request const& request, kvferry::SequenceOptions const& options) {
    try {
      return cache.allocate(request.text, options);
    } catch (kvferry::Error const& error) {
      if (error.code() != kvferry::ErrorCode::OutOfMemory) throw;
      return {};
    }
  }

  /// Runs the model over as many of the jobs' tokens as fit in one step, and returns the jobs that took part.
  std::vector<Job*> step(std::list<Job>& jobs, kvferry::RequestType type) {
    std::vector<Job*> chosen;
    std::vector<kvferry::StepRequest> batch;
    toy::Text input;
    for (Job& job : jobs) {
      if (batch.size() == kMaxBatch || input.size() == kStepTokens) break;
      kvferry::Tokens const past = job.sequence.computedTokens();
      kvferry::Tokens const count = std::min(job.sequence.tokens() - past, kStepTokens - input.size());
      batch.push_back({.type = type, .pastTokens = past, .newTokens = count, .sequence = &job.sequence});
      std::ranges::copy(std::span(job.request.text).subspan(past, count), std::back_inserter(input));
      chosen.push_back(&job);
    }

    buffers.prepareStep(batch);
    toy::Text const next = toy::forward(cache.layout(), buffers.arrays(), input);
    for (std::size_t i = 0; i < batch.size(); ++i) {
      chosen[i]->sequence.markComputed(batch[i].pastTokens + batch[i].newTokens);
      chosen[i]->next = next[i];
    }
    return chosen;
  }
};
