#include "ucx/marker.hpp"

#include <fmt/core.h>
#include <sys/mman.h>
#include <unistd.h>

#include <filesystem>

#include "kvferry/detail/sha256.hpp"
#include "kvferry/detail/transport.hpp"

namespace kvferry::detail {

std::string sharedMemoryDomain() {
  std::error_code unknown;
  auto const facts = fmt::format("{} {} {} {}", bootId(), geteuid(),
                                 std::filesystem::read_symlink("/proc/self/ns/pid", unknown).string(),
                                 std::filesystem::read_symlink("/proc/self/ns/ipc", unknown).string());
  return toHex(Sha256().add(facts).finish()).substr(0, 32);
}

namespace transport::ucx {
namespace {

std::string fileName(std::uint64_t name) { return fmt::format("kvferry-channel-{:016x}", name); }

}  // namespace

Marker::Marker() : name_(randomWord()), file_(memfd_create(fileName(name_).c_str(), MFD_CLOEXEC)) {}

void Marker::describeIn(ChannelSignal& signal) const {
  if (!file_) return;
  signal.setNumber("marker", name_).setNumber("pid", getpid()).setNumber("fd", file_.get()).setNumber("uid", geteuid());
  signal.setText("domain", sharedMemoryDomain());
}

std::optional<PeerMarker> PeerMarker::find(ChannelSignal const& signal) {
  if (!signal.has("marker") || signal.number("uid") != geteuid()) return std::nullopt;
  if (signal.has("domain") && signal.text("domain") != sharedMemoryDomain()) return std::nullopt;
  PeerMarker marker;
  marker.path_ = fmt::format("/proc/{}/fd/{}", signal.number("pid"), signal.number("fd"));
  marker.target_ = fileName(signal.number("marker"));
  return marker.present() ? std::optional(marker) : std::nullopt;
}

bool PeerMarker::present() const {
  std::error_code gone;
  return std::filesystem::read_symlink(path_, gone).string().find(target_) != std::string::npos;
}

}  // namespace transport::ucx
}  // namespace kvferry::detail
