#include "sharing/exporter.hpp"

#include <unistd.h>

#include "kvferry/detail/fail.hpp"

namespace kvferry::detail::bufferpool {

Exporter::Exporter(Reference reference, std::string socketDir)
    : reference_(std::move(reference)), socketDir_(std::move(socketDir)) {
  auto const file = openManifest();
  if (file.size > Manifest::kLargest) fail(ErrorCode::Unsupported, "the peer's manifest is too large");
  std::string text(file.size, '\0');
  if (::pread(file.fd.get(), text.data(), text.size(), 0) != std::ssize(text)) failSystem("cannot read the manifest");
  manifest_ = Manifest::parse(text);
}

MemoryFile Exporter::openManifest() try {
  return MemoryFile::openFrom(reference_.pid, reference_.fd, reference_.token, false);
} catch (Error const& unseen) {
  if (socketDir_.empty()) throw;
  visible_ = false;
  try {
    return connect(socketDir_);
  } catch (Error const& error) {
    fail(ErrorCode::Unsupported, "{}, and {}", error.what(), unseen.what());
  }
}

MemoryFile Exporter::connect(std::string const& folder) {
  client_.emplace(SocketFolder(folder), reference_.token);
  return MemoryFile::openGiven(reference_.pid, client_->next(), reference_.token, false);
}

MemoryFile Exporter::nextFile(Manifest::Region const& region, bool writable) {
  return visible_ ? MemoryFile::openFrom(reference_.pid, region.fd, region.token, writable)
                  : MemoryFile::openGiven(reference_.pid, client_->next(), region.token, writable);
}

FileDescriptor Exporter::nextSegment() {
  // A GPU's descriptor cannot be opened through /proc, but the exporter's folder can.
  try {
    if (!client_) connect(fmt::format("/proc/{}/fd/{}", reference_.pid, manifest_.folderFd));
  } catch (Error const&) {
    if (socketDir_.empty()) throw;
    connect(socketDir_);
  }
  return client_->next();
}

}  // namespace kvferry::detail::bufferpool
