#pragma once

#include <atomic>
#include <condition_variable>
#include <thread>

#include "directory/published_prefixes.hpp"
#include "directory/redis.hpp"
#include "kvferry/detail/mutex.hpp"

namespace kvferry::server {

/// Keeps this rank's descriptor in the directory and, for a team's first rank, what its cache holds. All of that
/// happens on a thread of its own, and whatever is added during one batch goes in the next.
class Publisher {
 public:
  struct Member {
    Team team;
    std::size_t position = 0;
    Descriptor descriptor;
  };

  Publisher(RedisTarget const& target, DirectoryKeys const& keys, KvCacheManager const& cache, Member self);
  ~Publisher();

  void add(Prompt prompt);

  /// Takes the descriptor out, and publishes nothing more.
  void withdraw();

  /// Whether the latest batch arrived.
  bool isConnected() const { return connected_; }

 private:
  void run();
  void publish(std::vector<Prompt> prompts);
  void write(std::vector<std::string> added, std::vector<std::string> const& gone);
  void send(std::vector<RedisCommand>& commands, std::size_t atLeast);

  RedisTarget const& target_;
  KvCacheManager const& cache_;
  Member const self_;
  std::string const ownKey_;
  std::string const ownValue_;
  std::atomic<bool> connected_ = false;

  // The thread's.
  RedisConnection connection_{target_};
  PublishedPrefixes published_;
  std::uint64_t sweptEvictions_ = 0;
  TimePoint nextSweep_;
  TimePoint nextTry_;
  TimePoint nextRefresh_;
  bool hasWarned_ = false;

  detail::Mutex mutex_;
  std::condition_variable changed_;
  std::vector<Prompt> waiting_ KVFERRY_GUARDED_BY(mutex_);
  Tokens waitingTokens_ KVFERRY_GUARDED_BY(mutex_) = 0;
  std::atomic<bool> withdrawn_ = false;  ///< Set under the lock.
  std::thread thread_;
};

}  // namespace kvferry::server
