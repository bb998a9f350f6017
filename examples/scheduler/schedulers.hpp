#pragma once

#include <deque>
#include <map>
#include <utility>

#include "worker.hpp"

enum class Flow { ContextFirst, GenerationFirst };

/// Runs prompts in chunks, and offers their caches with the first token as the payload.
class ContextScheduler {
 public:
  explicit ContextScheduler(Flow flow) : flow_(flow) {}

  Worker const& worker() const { return worker_; }
  bool idle() const { return waiting_.empty() && running_.empty() && offers_ == 0; }
  void submit(Request request) { waiting_.push_back(std::move(request)); }

  /// Returns the tickets of the prompts that have finished, in the context-first flow.
  std::vector<kvferry::Ticket> step() {
    for (auto const& outcome : worker_.node.poll()) {
      if (!outcome.ok()) throw kvferry::Error(*outcome.error);
      --offers_;
    }
    admit();

    std::vector<kvferry::Ticket> tickets;
    for (Job* job : worker_.step(running_, kvferry::RequestType::Context)) {
      kvferry::Tokens const computed = job->sequence.computedTokens();
      bool const finished = computed == job->sequence.tokens();
      std::string const firstToken = std::to_string(job->next);
      if (job->stream) {
        job->stream->markReady({.tokens = computed, .payload = finished ? firstToken : ""});
      } else if (finished) {
        auto const offer = worker_.node.offer(job->request.id, job->sequence.blocks(), {.payload = firstToken});
        tickets.push_back(offer.ticket());
      }
      // The offer pins the blocks until it ends.
      if (finished) job->sequence.release();
    }
    running_.remove_if([](Job const& job) { return !job.sequence; });
    return tickets;
  }

 private:
  void admit() {
    for (; !waiting_.empty() && running_.size() < Worker::kMaxBatch; waiting_.pop_front()) {
      Job job{waiting_.front(), worker_.tryAllocate(waiting_.front(), {})};
      if (!job.sequence) return;
      if (flow_ == Flow::GenerationFirst) {
        job.stream = worker_.node.offer(job.request.id, job.sequence.blocks(), {.streaming = true});
      }
      ++offers_;
      running_.push_back(std::move(job));
    }
  }

  Flow flow_;
  Worker worker_;
  std::deque<Request> waiting_;
  std::list<Job> running_;
  std::size_t offers_ = 0;
};

/// Fetches caches and decodes them, in batches that requests join and leave at every step.
class GenerationScheduler {
 public:
  Worker const& worker() const { return worker_; }
  void submit(Request request, kvferry::Ticket ticket) { waiting_.emplace_back(std::move(request), std::move(ticket)); }

  /// Returns the requests that have finished.
  std::vector<Request> step() {
    admit();
    receive();
    std::vector<Request> finished;
    for (Job* job : worker_.step(running_, kvferry::RequestType::Generation)) {
      if (job->request.text.size() + 1 < job->request.finalLength) {
        append(*job, job->next);
      } else {
        job->request.text.push_back(job->next);
        finished.push_back(job->request);
        job->sequence.release();
      }
    }
    running_.remove_if([](Job const& job) { return !job.sequence; });
    return finished;
  }

 private:
  // The cache has room for a full batch at its final length. A scheduler that admits more must preempt a request when
  // append() throws OutOfMemory.
  void admit() {
    for (; !waiting_.empty() && fetching_.size() + running_.size() < Worker::kMaxBatch; waiting_.pop_front()) {
      auto const& [request, ticket] = waiting_.front();
      Job job{request, worker_.tryAllocate(request, {.forFetch = true})};
      if (!job.sequence) return;
      worker_.node.fetch(ticket, job.sequence.blocks());
      fetching_.emplace(request.id, std::move(job));
    }
  }

  void receive() {
    auto const patience = std::chrono::milliseconds(running_.empty() ? 1 : 0);
    for (auto const& outcome : worker_.node.poll(patience)) {
      if (!outcome.ok()) throw kvferry::Error(*outcome.error);
      running_.push_back(std::move(fetching_.extract(outcome.id).mapped()));
      append(running_.back(), std::stoi(outcome.payload));
    }
  }

  static void append(Job& job, kvferry::TokenId token) {
    job.request.text.push_back(token);
    job.sequence.append(std::span(&token, 1));
  }

  Worker worker_;
  std::deque<std::pair<Request, kvferry::Ticket>> waiting_;
  std::map<std::string, Job> fetching_;
  std::list<Job> running_;
};
