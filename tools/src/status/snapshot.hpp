#pragma once

#include <cstddef>
#include <nlohmann/json.hpp>
#include <optional>
#include <string>

#include "kvferry/error.hpp"

namespace kvferry::tools {

/// A server's answers to GET /v1/status and GET /v1/holders at one moment.
class StatusSnapshot {
 public:
  /// Throws Protocol unless they are such answers.
  StatusSnapshot(std::string const& status, std::string const& holders);

  /// Rates are since `earlier` if that is of the same process, and otherwise since the server started.
  /// Only the `holders` oldest are listed.
  std::string toText(std::optional<StatusSnapshot> const& earlier, std::size_t holders) const;

  /// One line: the status, with "rates" and all "holders".
  std::string toJson(std::optional<StatusSnapshot> const& earlier) const;

 private:
  nlohmann::ordered_json status_;
  nlohmann::ordered_json holders_;
};

/// One line, in the form of the errors of the HTTP API.
std::string errorAsJson(Error const& error);

}  // namespace kvferry::tools
