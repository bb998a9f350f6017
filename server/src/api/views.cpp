#include "api/views.hpp"

#include <nlohmann/json.hpp>

#include "kvferry/detail/base64.hpp"
#include "kvferry/version.hpp"

namespace kvferry::server {
namespace {

using Json = nlohmann::ordered_json;

Response respondWith(Json const& body) { return {body.dump(-1, ' ', false, Json::error_handler_t::replace) + '\n'}; }

int statusOf(Error const& error) {
  if (auto const* const chosen = dynamic_cast<HttpError const*>(&error)) return chosen->status();
  switch (error.code()) {
    case ErrorCode::InvalidArgument:
    case ErrorCode::Unsupported:
    case ErrorCode::Mismatch:
    case ErrorCode::LinkRefused:
      return 400;
    case ErrorCode::Unauthenticated:
      return 401;
    case ErrorCode::NotFound:
      return 404;
    case ErrorCode::DuplicateId:
    case ErrorCode::Cancelled:
      return 409;
    case ErrorCode::Busy:
      return 429;
    case ErrorCode::Closed:
      return 503;
    case ErrorCode::OutOfMemory:
      return 507;
    default:
      return 500;
  }
}

Json toJson(Error const& error) {
  return {{"code", toString(error.code())}, {"message", error.what()}, {"remedy", toString(error.remedy())}};
}

Json toJson(std::vector<BlockTable> const& tables) {
  auto lists = Json::array();
  for (auto const& table : tables) lists.push_back(table.ids);
  return lists;
}

void addRoute(Json& object, Route const& route) {
  object["path"] = toString(route.path);
  object["link"] = toString(route.link);
  object["reason"] = route.reason;
  object["encrypted"] = route.encrypted;
}

Json toJson(TransferRecord const& record) {
  auto const& outcome = record.outcome;
  Json object{{"transfer", record.id()}, {"state", !outcome ? "active" : outcome->ok() ? "succeeded" : "failed"}};
  if (!outcome) return object;
  addRoute(object, outcome->route);
  object["bytes"] = outcome->bytes;
  object["wire_bytes"] = outcome->wireBytes;
  object["skipped_bytes"] = outcome->skippedBytes;
  if (outcome->kind == TransferKind::Fetch) object["vouched"] = outcome->vouched;
  object["waiting_seconds"] = toSeconds(outcome->waiting);
  object["elapsed_seconds"] = toSeconds(outcome->elapsed);
  if (!outcome->payload.empty()) object["payload"] = detail::toBase64(outcome->payload);
  if (outcome->error) object["error"] = toJson(*outcome->error);
  return object;
}

Json toJson(BlockCounts const& counts) {
  return {{"total", counts.total},
          {"free", counts.free},
          {"cached", counts.cached},
          {"used", counts.used},
          {"pinned", counts.pinned}};
}

Json toJson(TransferCounters const& counters, std::int64_t active) {
  auto failed = Json::object();
  for (auto const& [code, count] : counters.failed) failed[std::string(toString(code))] = count;
  return {{"succeeded", counters.succeeded},
          {"failed", failed},
          {"active", active},
          {"bytes", counters.bytes},
          {"wire_bytes", counters.wireBytes},
          {"skipped_bytes", counters.skippedBytes},
          {"waiting_seconds", toSeconds(counters.waiting)},
          {"moving_seconds", toSeconds(counters.moving)}};
}

Json toJson(StagingStatus const& staging) {
  return {{"allocated_bytes", staging.allocatedBytes},
          {"limit_bytes", staging.limitBytes},
          {"used_bytes", staging.usedBytes},
          {"fallback_bytes", staging.fallbackBytes},
          {"fallback_uses", staging.fallbackUses},
          {"chunk_bytes", staging.chunkBytes},
          {"lanes", staging.lanes}};
}

Json toJson(LookupCounters const& counters) {
  return {{"hits", counters.hits}, {"misses", counters.misses}, {"tokens", counters.tokens}};
}

void addCache(Json& object, CacheStats const& stats) {
  object["blocks"] = toJson(stats.blocks);
  object["host_tier"] = toJson(stats.hostTier);
  object["prefix"] = {{"queries", stats.prefixQueries},
                      {"hits", stats.prefixHits},
                      {"queried_tokens", stats.queriedTokens},
                      {"reused_tokens", stats.reusedTokens},
                      {"evictions", stats.evictions}};
}

void addTransceiver(Json& object, Status const& status) {
  auto const active = [&](TransferKind kind) {
    return std::ranges::count(status.transfers, kind, &TransferStatus::kind);
  };
  object["staging"] = toJson(status.staging);
  object["offers"] = toJson(status.offers, active(TransferKind::Offer));
  object["fetches"] = toJson(status.fetches, active(TransferKind::Fetch));
  object["lookups"] = {{"asked", toJson(status.lookupsAsked)}, {"served", toJson(status.lookupsServed)}};
  auto& stages = object["stage_seconds"] = Json::object();
  for (auto const& [stage, time] : status.stageTime) stages[std::string(toString(stage))] = toSeconds(time);
  auto& peers = object["peers"] = Json::array();
  for (auto const& peer : status.peers) {
    peers.push_back({{"address", peer.address}, {"rank", peer.rank}, {"kind", toString(peer.kind)}});
    addRoute(peers.back(), peer.route);
  }
}

}  // namespace

Response describeError(Error const& error) {
  auto response = respondWith({{"error", toJson(error)}});
  response.status = statusOf(error);
  if (response.status == 401) response.headers.emplace_back("WWW-Authenticate", "Bearer");
  if (response.status == 426) response.headers.emplace_back("Upgrade", "TLS/1.3, HTTP/1.1");
  if (error.code() == ErrorCode::Busy) response.headers.emplace_back("Retry-After", "1");
  return response;
}

Response describeSequence(Entry const& entry) {
  Json object{{"id", entry.id},
              {"state", toString(entry.state)},
              {"num_tokens", entry.tokens},
              {"cached_tokens", entry.cachedTokens},
              {"kv_bytes", entry.kvBytes},
              {"bytes", 0},
              {"wire_bytes", 0}};
  if (entry.crossTokens > 0) object["cross_tokens"] = entry.crossTokens;
  auto const add = [&](char const* name, TransferRecord const& record) {
    if (record.outcome) {
      object["bytes"] = record.outcome->bytes;
      object["wire_bytes"] = record.outcome->wireBytes;
    }
    if (record.outcome && record.outcome->route.path != Path::Auto) {
      object["path"] = toString(record.outcome->route.path);
      object["link"] = toString(record.outcome->route.link);
    }
    object[name] = toJson(record);
  };
  if (entry.fetch) add("fetch", *entry.fetch);
  if (!entry.offers.empty()) add("offer", entry.offers.back());
  if (entry.state == SequenceState::Failed) object["error"] = toJson(*entry.fetch->outcome->error);
  object["block_tables"] = toJson(entry.tables());
  return respondWith(object);
}

Response describeTicket(Ticket const& ticket) {
  return respondWith({{"ticket", ticket.toString()}, {"transfer", ticket.id}});
}

Response describeLookup(Lookup const& found) {
  Json object{{"num_tokens", found.tokens}, {"cached_tokens", found.cachedTokens}, {"bytes", found.bytes}};
  if (found.ticket) {
    object["ticket"] = found.ticket->toString();
  } else {
    object["reason"] = found.reason;
  }
  if (found.expected) object["expected_seconds"] = toSeconds(*found.expected);
  return respondWith(object);
}

Response describeAttachment(std::string const& id, std::string const& pool) {
  return respondWith({{"id", id}, {"pool", pool}});
}

Response describeDeletion(bool existed) { return respondWith({{"deleted", existed}}); }

Response describeStatus(Service& service) {
  auto const& options = service.options();
  auto& transceiver = service.transceiver();
  Json object{{"version", version()},
              {"role", toString(options.role)},
              {"model", options.spec.model},
              {"revision", options.spec.revision},
              {"identity", options.spec.identity},
              {"parallel", options.cache.topology.toString()},
              {"rank", options.cache.rank},
              {"memory", options.cache.memory.toString()},
              {"block_size", options.cache.blockSize},
              {"listen", transceiver.listenAddress()},
              {"descriptor", transceiver.descriptor().toString()},
              {"draining", service.draining()},
              {"uptime_seconds", toSeconds(service.uptime())},
              {"sequences", service.entries().size()},
              {"attachments", service.attachments()}};
  if (service.directory() != nullptr) object["directory_connected"] = service.directory()->isConnected();
  addCache(object, service.cache().stats());
  addTransceiver(object, transceiver.status());
  object["spec"] = Json::parse(options.spec.toJson());
  return respondWith(object);
}

Response describeHolders(Service& service, bool withTables) {
  std::multimap<Duration, Json, std::greater<>> byAge;
  auto const add = [&](TransferStatus const& holder, std::string_view kind, Entry const* entry) {
    Json object{{"id", holder.id},         {"kind", kind},
                {"phase", holder.phase},   {"peers", holder.peers},
                {"blocks", holder.blocks}, {"age_seconds", toSeconds(holder.age)}};
    if (entry != nullptr) object["sequence"] = entry->id;
    if (entry != nullptr && !entry->attachment.empty()) object["attachment"] = entry->attachment;
    if (entry != nullptr && withTables) object["block_tables"] = toJson(entry->tables());
    byAge.emplace(holder.age, std::move(object));
  };
  for (auto const& transfer : service.transceiver().status().transfers) {
    add(transfer, toString(transfer.kind), service.ownerOf(transfer.tag).get());
  }
  for (auto const& [id, entry] : service.entries()) {
    if (!entry->sequence && !entry->lent) continue;
    add({.id = id,
         .phase = std::string(toString(entry->state)),
         .blocks = entry->blockCount(),
         .age = Clock::now() - entry->created},
        "sequence", entry.get());
  }
  auto holders = Json::array();
  for (auto& [age, holder] : byAge) holders.push_back(std::move(holder));
  return respondWith({{"holders", std::move(holders)}});
}

Response describeTrace(std::vector<TraceEvent> const& events) {
  auto const nanoseconds = [](auto time) { return Duration(time.time_since_epoch()).count(); };
  auto list = Json::array();
  for (auto const& event : events) {
    list.push_back({{"transfer", event.id},
                    {"kind", toString(event.kind)},
                    {"stage", toString(event.stage)},
                    {"lane", event.lane},
                    {"bytes", event.bytes},
                    {"begin_ns", nanoseconds(event.begin)},
                    {"end_ns", nanoseconds(event.end)}});
  }
  return respondWith({{"now_ns", nanoseconds(Clock::now())},
                      {"unix_ns", nanoseconds(std::chrono::system_clock::now())},
                      {"events", std::move(list)}});
}

}  // namespace kvferry::server
