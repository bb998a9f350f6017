#pragma once

#include <optional>
#include <string>

#include "kvferry/detail/system.hpp"

namespace kvferry::tools {

/// A line of text that this user's processes on this host can look up by name. It vanishes with its process.
class Notice {
 public:
  Notice(std::string const& name, std::string text);

  /// Answers the readers that are waiting.
  void serve() const;

  /// Nothing if there is no such notice yet.
  static std::optional<std::string> read(std::string const& name);

 private:
  detail::FileDescriptor listener_;
  std::string text_;
};

}  // namespace kvferry::tools
