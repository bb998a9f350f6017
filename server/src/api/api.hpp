#pragma once

#include <deque>
#include <unordered_map>

#include "api/routes.hpp"
#include "encoding.hpp"

namespace kvferry::server {

/// What all routes share: authorisation, matching, and answering a retried POST without repeating it.
class Api {
 public:
  Api(Service& service, PieceCopier& copier);

  void handle(ExchangePtr const& exchange);

 private:
  struct Remembered {
    Digest request;
    std::string sequence;  ///< Empty if the answer was the ticket.
    Ticket ticket;
  };

  void authorise(Request const& request);
  Response post(HttpRoute const& route, Call const& call, std::string_view body);
  void remember(std::string const& key, Remembered answer);

  Service& service_;
  PieceCopier& copier_;
  std::vector<Digest> tokens_;
  std::vector<Digest> secrets_;
  bool warnedOfSecret_ = false;

  std::unordered_map<std::string, Remembered> remembered_;
  std::deque<std::string> keysByAge_;
  std::size_t rememberedWeight_ = 0;
};

}  // namespace kvferry::server
