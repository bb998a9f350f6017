#pragma once

#include <deque>
#include <unordered_map>

#include "api/access.hpp"
#include "api/request_worker.hpp"
#include "api/routes.hpp"
#include "kvferry/detail/sha256.hpp"

namespace kvferry::server {

/// What all routes share: authorisation, matching, and answering a retried POST without repeating it.
class Api {
 public:
  Api(Reactor& reactor, Service& service, PieceCopier& copier);

  void handle(ExchangePtr const& exchange);

 private:
  struct Remembered {
    detail::Sha256::Value request;
    std::string sequence;  ///< Empty if the answer was the ticket.
    Ticket ticket;
  };

  struct ParsedBody {
    detail::Sha256::Value digest{};  ///< Of the target and the body, if there is an Idempotency-Key.
    std::optional<Fields> fields;
  };

  void parse(HttpRoute const& route, Call const& call, std::string_view body);
  void post(HttpRoute const& route, Call const& call, ParsedBody const& body);
  void allocateFor(Call const& call, detail::Sha256::Value const& digest, Service::BlockWork const& pending);
  bool answerIfRepeated(Call const& call, detail::Sha256::Value const& digest);
  void respond(Call const& call, detail::Sha256::Value const& digest, Answer const& answer);
  void remember(std::string const& key, Remembered answer);

  Service& service_;
  PieceCopier& copier_;
  AccessPolicy access_;
  RequestWorker worker_;
  RequestWorker allocator_;

  std::unordered_map<std::string, Remembered> remembered_;
  std::deque<std::string> keysByAge_;
  std::size_t rememberedWeight_ = 0;
};

}  // namespace kvferry::server
