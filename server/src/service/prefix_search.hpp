#pragma once

#include <map>

#include "directory/directory.hpp"
#include "http/reactor.hpp"
#include "kvferry/transceiver.hpp"

namespace kvferry::server {

/// Runs look-ups: of one node, or of those that the directory names, in turn until one hits. For the reactor's thread.
class PrefixSearch {
 public:
  struct Question {
    Prompt prompt;
    std::optional<std::vector<Descriptor>> ranks;
    bool onlyLonger = false;  ///< Than what the cache has.
    Duration timeout{};
  };

  using Reply = std::function<void(Lookup const&)>;

  /// `directory` may be null.
  PrefixSearch(Reactor& reactor, KvCacheManager const& cache, Transceiver& transceiver, Directory* directory)
      : reactor_(reactor), cache_(cache), transceiver_(transceiver), directory_(directory) {}

  /// Unless this throws, `reply` is called once, later.
  void start(Question question, Reply reply);

 private:
  struct Search {
    std::shared_ptr<Prompt const> prompt;
    LookupOptions options;
    TimePoint deadline;
    Reply reply;
    std::vector<std::vector<Descriptor>> untried;  ///< The best is last.
    Subscription patience;                         ///< While it waits for the directory.
  };

  void onHints(std::uint64_t key, Directory::Hints hints);
  void ask(std::uint64_t key, Search& search);
  void onAnswer(std::uint64_t key, Lookup answer);

  Reactor& reactor_;
  KvCacheManager const& cache_;
  Transceiver& transceiver_;
  Directory* directory_;
  std::map<std::uint64_t, Search> searches_;  ///< Other threads hold only their keys.
  std::uint64_t lastKey_ = 0;
};

}  // namespace kvferry::server
