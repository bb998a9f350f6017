#pragma once

#include <string>
#include <vector>

#include "encoding.hpp"
#include "http/exchange.hpp"
#include "kvferry/detail/server.hpp"

namespace kvferry::server {

/// Who may call the routes other than the probes.
class Access {
 public:
  explicit Access(detail::ServerOptions const& options);

  /// Throws the refusal.
  void check(Request const& request);

 private:
  void checkNotFromBrowser(Request const& request) const;
  void checkToken(Request const& request);

  bool requiresHttps_;  ///< Beyond loopback.
  std::vector<std::string> hosts_;
  std::vector<Digest> tokens_;
  std::vector<Digest> secrets_;
  bool warnedOfSecret_ = false;
};

}  // namespace kvferry::server
