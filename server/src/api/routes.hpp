#pragma once

#include <map>

#include "api/fields.hpp"
#include "http/exchange.hpp"
#include "service/piece_copier.hpp"
#include "service/service.hpp"

namespace kvferry::server {

/// A request that has been authorised, matched to a route, and checked for unknown names.
struct Call {
  Service& service;
  PieceCopier& copier;
  ExchangePtr exchange;
  std::string id;  ///< What stood for "{id}".
  std::map<std::string, std::string> query;
};

/// What a POST gives: a sequence, or else a ticket.
struct Answer {
  EntryPtr entry;
  Ticket ticket;

  /// Instead, for a POST that needs blocks.
  std::optional<Service::BlockWork> blockWork;

  /// Instead, for one that responds for itself, and so is done again if it is repeated.
  bool respondsLater = false;
};

/// What a route accepts.
struct RouteShape {
  std::string_view method;
  std::string_view path;                 ///< "{id}" stands for one segment.
  std::vector<std::string_view> fields;  ///< Of its JSON body.
  std::vector<std::string_view> query;
};

struct HttpRoute {
  RouteShape shape;

  /// Exactly one is set. `post` gets the JSON body and is done when it returns; `handle` responds for itself.
  Answer (*post)(Call const&, Fields const&) = nullptr;
  void (*handle)(Call const&) = nullptr;

  /// It needs no token, and is answered however many requests are in flight.
  bool probe = false;
};

std::vector<HttpRoute> const& routeTable();

}  // namespace kvferry::server
