#pragma once

#include <optional>
#include <string>

#include "sharing/descriptor_passing.hpp"
#include "sharing/manifest.hpp"

namespace kvferry::detail::bufferpool {

/// Another process's export, reached through /proc or else through the socket folder. Its calls throw the reason.
/// Ask for the memfds and segments in the order of the manifest.
class Exporter {
 public:
  Exporter(Reference reference, std::string socketDir);

  Manifest const& manifest() const { return manifest_; }

  /// Whether it was found through /proc, and so is in this PID namespace.
  bool isVisible() const { return visible_; }

  MemoryFile nextFile(Manifest::Region const& region, bool writable);
  FileDescriptor nextSegment();

 private:
  MemoryFile openManifest();

  /// Gives the manifest, which comes first.
  MemoryFile connect(std::string const& folder);

  Reference reference_;
  std::string socketDir_;
  bool visible_ = true;
  std::optional<DescriptorClient> client_;
  Manifest manifest_;
};

}  // namespace kvferry::detail::bufferpool
