#pragma once

#include "http/exchange.hpp"
#include "service/service.hpp"

/// The bodies of responses, as docs/openapi.yaml states them.
namespace kvferry::server {

Response describeError(Error const& error);
Response describeSequence(Entry const& entry);
Response describeTicket(Ticket const& ticket);
Response describeLookup(Lookup const& found);
Response describeAttachment(std::string const& id, std::string const& pool);
Response describeDeletion(bool existed);
Response describeStatus(Service& service);
Response describeHolders(Service& service, bool withTables);
Response describeTrace(std::vector<TraceEvent> const& events);

inline double toSeconds(Duration duration) { return std::chrono::duration<double>(duration).count(); }

}  // namespace kvferry::server
