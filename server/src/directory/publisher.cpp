#include "directory/publisher.hpp"

#include <utility>

#include "kvferry/detail/log.hpp"

namespace kvferry::server {
namespace {

constexpr std::chrono::seconds kBeat{1};
constexpr std::chrono::seconds kBatchTimeout{2};

/// A prefix's entry is void as soon as its node's descriptors have expired. Its own lifetime only frees the memory.
constexpr std::chrono::seconds kRankLifetime{10};
constexpr std::chrono::seconds kPrefixLifetime{600};

constexpr int kHoldersKept = 8;
constexpr std::size_t kCommandsInBatch = 3072;
constexpr Tokens kMostWaitingTokens = Tokens{1} << 23U;

/// A sweep reads every cached token, so it gets one part in this many of the thread's time.
constexpr int kSweepShare = 20;

}  // namespace

Publisher::Publisher(RedisTarget const& target, DirectoryKeys const& keys, KvCacheManager const& cache, Member self)
    : target_(target),
      cache_(cache),
      self_(std::move(self)),
      ownKey_(self_.team.keyOf(self_.position)),
      ownValue_(keys.sign(ownKey_, self_.descriptor)),
      published_(cache, keys),
      thread_([this] { run(); }) {}

Publisher::~Publisher() {
  withdraw();
  thread_.join();
}

void Publisher::add(Prompt prompt) {
  detail::Lock const lock(mutex_);
  if (withdrawn_ || waitingTokens_ > kMostWaitingTokens) return;
  waitingTokens_ += prompt.tokens.size();
  waiting_.push_back(std::move(prompt));
  changed_.notify_one();
}

void Publisher::withdraw() {
  detail::Lock const lock(mutex_);
  withdrawn_ = true;
  changed_.notify_one();
}

void Publisher::run() {
  detail::nameThread("kvferry-publish");
  for (bool isLast = false; !isLast;) {
    detail::Lock lock(mutex_);
    isLast = withdrawn_;
    auto prompts = std::exchange(waiting_, {});
    waitingTokens_ = 0;
    lock.unlock();
    try {
      if (!isLast) {
        publish(std::move(prompts));
      } else if (connected_.exchange(false)) {
        connection_.run({{RedisCommand{"DEL", ownKey_}}}, Clock::now() + kBeat);
      }
    } catch (std::exception const& error) {
      connected_ = false;
      nextTry_ = Clock::now() + kBeat;
      nextRefresh_ = {};
      if (!std::exchange(hasWarned_, true)) {
        detail::log(detail::LogLevel::Warning, "the directory at {} is out of use, so look-ups in it will miss: {}",
                    target_.address.toString(), error.what());
      }
    }
    lock.lock();
    changed_.wait_for(lock, kBeat, [this]() KVFERRY_REQUIRES(mutex_) { return withdrawn_ || !waiting_.empty(); });
  }
}

void Publisher::publish(std::vector<Prompt> prompts) {
  std::vector<std::string> gone;
  auto const began = Clock::now();
  if (auto const evictions = cache_.stats().evictions; evictions != sweptEvictions_ && began >= nextSweep_) {
    sweptEvictions_ = evictions;
    gone = published_.sweep();
    nextSweep_ = began + std::max<Duration>(kBeat, kSweepShare * (Clock::now() - began));
  }
  std::vector<std::string> added;
  for (auto& prompt : prompts) std::ranges::move(published_.add(std::move(prompt)), std::back_inserter(added));
  if (Clock::now() < nextTry_) return;

  write(std::move(added), gone);
  connected_ = true;
  if (std::exchange(hasWarned_, false)) {
    detail::log(detail::LogLevel::Info, "the directory at {} is in use again", target_.address.toString());
  }
}

void Publisher::write(std::vector<std::string> added, std::vector<std::string> const& gone) {
  std::vector<RedisCommand> const beat{{"EXISTS", ownKey_},
                                       {"SET", ownKey_, ownValue_, "EX", std::to_string(kRankLifetime.count())}};
  bool const wasForgotten = connection_.run(beat, Clock::now() + kBatchTimeout).front() != RedisConnection::Reply{"1"};
  if (wasForgotten || Clock::now() >= nextRefresh_) {
    added = published_.all();
    nextRefresh_ = Clock::now() + kPrefixLifetime / 3;
  }

  auto const member = self_.team.toString();
  auto const now = std::to_string(std::chrono::system_clock::now().time_since_epoch() / std::chrono::milliseconds(1));
  std::vector<RedisCommand> commands;
  for (auto const& key : gone) {
    commands.push_back({"ZREM", key, member});
    send(commands, kCommandsInBatch);
  }
  for (auto const& key : added) {
    commands.push_back({"ZADD", key, now, member});
    commands.push_back({"EXPIRE", key, std::to_string(kPrefixLifetime.count())});
    commands.push_back({"ZREMRANGEBYRANK", key, "0", std::to_string(-kHoldersKept - 1)});
    send(commands, kCommandsInBatch);
  }
  send(commands, 1);
}

void Publisher::send(std::vector<RedisCommand>& commands, std::size_t atLeast) {
  if (commands.size() < atLeast) return;
  if (!withdrawn_) connection_.run(commands, Clock::now() + kBatchTimeout);
  commands.clear();
}

}  // namespace kvferry::server
