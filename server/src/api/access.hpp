#pragma once

#include <string>
#include <vector>

#include "http/exchange.hpp"
#include "kvferry/detail/server.hpp"
#include "kvferry/detail/sha256.hpp"

namespace kvferry::server {

/// Who may call the routes other than the probes.
class AccessPolicy {
 public:
  explicit AccessPolicy(detail::ServerOptions const& options);

  /// Throws the refusal.
  void check(Request const& request);

 private:
  void checkNotFromBrowser(Request const& request) const;
  void checkToken(Request const& request);

  bool requiresHttps_;  ///< Beyond loopback.
  std::vector<std::string> hosts_;
  std::vector<detail::Sha256::Value> tokens_;
  std::vector<detail::Sha256::Value> secrets_;
  bool warnedOfSecret_ = false;
};

}  // namespace kvferry::server
