#include "sharing/manifest.hpp"

#include <unistd.h>

#include <algorithm>
#include <nlohmann/json.hpp>
#include <sstream>
#include <utility>

#include "kvferry/detail/fail.hpp"

namespace kvferry::detail::bufferpool {
namespace {

using nlohmann::json;

/// Changes when either format does in a way that an older importer cannot ignore.
constexpr std::string_view kFormat = "kvferry-export-1";

/// A reference has no empty field.
std::string thisBootId() { return bootId().empty() ? "unknown" : bootId(); }

/// Their sum cannot overflow.
std::vector<Bytes> segmentsFrom(json const& list) {
  auto sizes = list.get<std::vector<Bytes>>();
  Bytes room = Bytes{1} << 56U;
  auto const fits = [&](Bytes size) { return size != 0 && size <= std::exchange(room, room - size); };
  if (sizes.empty() || !std::ranges::all_of(sizes, fits)) {
    fail(ErrorCode::Unsupported, "the peer's manifest of exported memory is malformed: a segment has a bad size");
  }
  return sizes;
}

json toJson(Manifest::Region const& region, bool onGpu) {
  if (!onGpu) return {{"fd", region.fd}, {"token", region.token}};
  return region.segments.empty() ? json{{"handle", region.handle}} : json{{"segments", region.segments}};
}

}  // namespace

Reference Reference::to(MemoryFile const& file) { return {thisBootId(), ::getpid(), file.fd.get(), file.token}; }

Reference Reference::parse(std::string_view text) {
  std::string words(text.substr(0, 256));
  std::ranges::replace(words, ':', ' ');
  std::istringstream input(words);
  input.imbue(std::locale::classic());
  std::string format;
  Reference reference;
  input >> format >> reference.bootId >> reference.pid >> reference.fd >> reference.token;
  if (!input || reference.pid <= 0 || reference.fd < 0 || reference.toString() != text) {
    fail(ErrorCode::Unsupported, "'{}' is not a reference to exported memory that this version can read",
         printable(text));
  }
  return reference;
}

std::string Reference::toString() const { return fmt::format("{}:{}:{}:{}:{}", kFormat, bootId, pid, fd, token); }

bool Reference::isOnThisHost() const { return bootId == thisBootId(); }

Manifest Manifest::parse(std::string_view text) try {
  auto const line = text.substr(0, text.find('\n'));
  auto const root = json::parse(line);
  Manifest manifest{.gpuUuid = root.at("gpu").get<std::string>(),
                    .note = std::string(text.substr(std::min(text.size(), line.size() + 1))),
                    .folderFd = root.value("folder", -1)};
  for (auto const& entry : root.at("regions")) {
    auto& region = manifest.regions.emplace_back();
    if (manifest.gpuUuid.empty()) {
      entry.at("fd").get_to(region.fd);
      entry.at("token").get_to(region.token);
    } else if (entry.contains("segments")) {
      region.segments = segmentsFrom(entry.at("segments"));
    } else {
      entry.at("handle").get_to(region.handle);
    }
  }
  for (auto const& entry : root.at("pieces")) {
    manifest.pieces.push_back({entry.at(0).get<std::size_t>(), entry.at(1).get<Bytes>(), entry.at(2).get<Bytes>()});
  }
  return manifest;
} catch (json::exception const& error) {
  fail(ErrorCode::Unsupported, "the peer's manifest of exported memory is malformed: {}", printable(error.what()));
}

std::string Manifest::toString() const {
  json root{{"gpu", gpuUuid}, {"regions", json::array()}, {"pieces", json::array()}};
  if (folderFd >= 0) root["folder"] = folderFd;
  for (auto const& region : regions) root["regions"].push_back(toJson(region, !gpuUuid.empty()));
  for (auto const& piece : pieces) root["pieces"].push_back(json::array({piece.region, piece.offset, piece.size}));
  return root.dump() + '\n' + note;
}

}  // namespace kvferry::detail::bufferpool
