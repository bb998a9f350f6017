#pragma once

#include <nlohmann/json.hpp>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "kvferry/kv_cache_manager.hpp"
#include "kvferry/ticket.hpp"

namespace kvferry::server {

/// Throws InvalidArgument, with the nearest known name, unless `name` is known.
void requireKnown(std::string_view what, std::string_view name, std::span<std::string_view const> known);

/// The fields of a request's JSON body. One that is absent or null is empty; one that is wrong throws InvalidArgument.
class Fields {
 public:
  /// An empty body has no fields. The long lists are decoded here, so that this is the only call that can take long.
  Fields(std::string_view body, std::span<std::string_view const> known);

  std::optional<std::string> text(char const* name) const;

  /// Text, or a whole number as text.
  std::optional<std::string> identifier(char const* name) const;

  std::optional<std::string> payload(char const* name) const;
  std::optional<Tokens> count(char const* name) const;
  std::optional<Range> range(char const* name) const;
  std::optional<Duration> duration(char const* name) const;
  bool flag(char const* name) const;

  /// The field `tokens`.
  std::vector<TokenId> const& tokenIds() const;

  /// The fields `tickets`, merged, and `descriptors`.
  std::optional<Ticket> const& ticket() const { return ticket_; }
  std::optional<std::vector<Descriptor>> const& descriptors() const { return descriptors_; }

 private:
  std::optional<std::vector<std::string>> texts(char const* name) const;

  /// Null if it is absent. Throws unless `fits` it.
  nlohmann::json const* find(char const* name, std::string_view expected, bool (*fits)(nlohmann::json const&)) const;

  std::vector<TokenId> tokenIds_;
  nlohmann::json object_;
  std::optional<Ticket> ticket_;
  std::optional<std::vector<Descriptor>> descriptors_;
};

}  // namespace kvferry::server
