#pragma once

#include <ucp/api/ucp.h>

#include <memory>
#include <string>
#include <string_view>

#include "kvferry/error.hpp"

/// Starting the UCX library, and its log, errors and handles.
namespace kvferry::detail::transport::ucx {

/// Loads UCX's modules, routes its log to ours and gives SIGHUP back. Only the first call does anything.
void prepareLibrary();

/// UCX explains a failure only in its log. While this lives, the calling thread's errors are kept for a message.
class ErrorTrap {
 public:
  ErrorTrap();
  ErrorTrap(ErrorTrap const&) = delete;
  ErrorTrap& operator=(ErrorTrap const&) = delete;
  ~ErrorTrap();

  /// Throws "UCX could not <action>: <cause>" unless `status` is UCS_OK.
  void check(ucs_status_t status, std::string_view action, ErrorCode code = ErrorCode::System) const;

  std::string const& firstError() const { return firstError_; }

 private:
  std::string firstError_;
  std::string* outer_;
};

template <auto Release>
struct Releaser {
  template <class Handle>
  void operator()(Handle* handle) const {
    Release(handle);
  }
};

template <class Handle, auto Release>
using Owner = std::unique_ptr<Handle, Releaser<Release>>;

/// An operation in flight. Releasing it does not stop it.
using UcpRequest = Owner<void, ucp_request_free>;

}  // namespace kvferry::detail::transport::ucx
