#pragma once

#include <ucp/api/ucp.h>

#include <cstdio>
#include <functional>
#include <memory>
#include <string>
#include <string_view>

#include "kvferry/error.hpp"

/// UCX as a guest in this process: its log, its signal handler, its errors and its handles.
namespace kvferry::detail::ucx {

/// Loads UCX's modules, routes its log to ours and gives SIGHUP back. Only the first call does anything.
void prepareLibrary();

/// The N of the loaded UCX 1.N, which may differ from that of the headers.
unsigned minorVersion();

/// UCX explains a failure only in its log. While this lives, the calling thread's errors are kept for a message.
class ErrorTrap {
 public:
  ErrorTrap();
  ErrorTrap(ErrorTrap const&) = delete;
  ErrorTrap& operator=(ErrorTrap const&) = delete;
  ~ErrorTrap();

  /// Throws "UCX could not <action>: <cause>" unless `status` is UCS_OK.
  void check(ucs_status_t status, std::string_view action, ErrorCode code = ErrorCode::System) const;

  bool mentions(std::string_view phrase) const { return firstError_.find(phrase) != std::string::npos; }

 private:
  std::string firstError_;
  std::string* outer_;
};

/// What one of UCX's print functions writes.
std::string printed(std::function<void(std::FILE*)> const& print);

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
using Request = Owner<void, ucp_request_free>;

}  // namespace kvferry::detail::ucx
