#include <nlohmann/json.hpp>

#include "kvferry/detail/fail.hpp"
#include "kvferry/detail/pool_layout.hpp"
#include "spec/json.hpp"

namespace kvferry::detail {
namespace {

using Json = nlohmann::json;

/// Raised only for a change that an older reader must not ignore.
constexpr std::uint32_t kVersion = 1;

template <class Number>
Number numberFrom(Json const& value) {
  if (!value.is_number_unsigned() || value.get<std::uint64_t>() > std::numeric_limits<Number>::max()) {
    fail(ErrorCode::InvalidArgument, "'{}' is not a valid count", printable(value.dump()));
  }
  return value.get<Number>();
}

/// Each region starts at its extent, so no address is written.
std::string describe(Layout const& layout) {
  Json groups = Json::array();
  for (auto const& group : layout.groups) {
    Json strides = Json::array();
    for (auto const& region : group.regions) {
      strides.push_back(Json::array({region.blockStride, region.headStride, region.tokenStride}));
    }
    groups.push_back({{"block_size", group.blockSize}, {"blocks", group.blocks}, {"strides", std::move(strides)}});
  }
  return Json{{"kvferry_layout", kVersion},
              {"spec", layout.spec.toJson()},
              {"topology", layout.topology.toString()},
              {"rank", layout.rank},
              {"groups", std::move(groups)}}
      .dump();
}

Layout restore(Import const& import) {
  Json const note = kvcache::parseJsonObject(import.note(), "the description");
  if (auto const version = numberFrom<std::uint32_t>(note.at("kvferry_layout")); version != kVersion) {
    fail(ErrorCode::InvalidArgument, "it has version {}, and this build reads {}", version, kVersion);
  }
  Layout layout{.spec = CacheSpec::fromJson(note.at("spec").get<std::string>()),
                .topology = Topology::parse(note.at("topology").get<std::string>()),
                .rank = numberFrom<Rank>(note.at("rank")),
                .memory = import.memory()};
  auto const& extents = import.extents();
  std::size_t regions = 0;
  for (auto const& group : note.at("groups")) {
    auto& pool = layout.groups.emplace_back(GroupLayout{.blockSize = numberFrom<std::uint32_t>(group.at("block_size")),
                                                        .blocks = numberFrom<std::uint32_t>(group.at("blocks"))});
    for (auto const& strides : group.at("strides")) {
      if (regions == extents.size()) fail(ErrorCode::InvalidArgument, "it has more regions than were mapped");
      pool.regions.push_back({extents[regions++].data, numberFrom<Bytes>(strides.at(0)),
                              numberFrom<Bytes>(strides.at(1)), numberFrom<Bytes>(strides.at(2))});
    }
  }
  layout.validate();
  auto const spans = extentsOf(layout);
  for (std::size_t i = 0; i < spans.size(); ++i) {
    if (spans[i].size > extents[i].size) {
      fail(ErrorCode::InvalidArgument, "region {} spans {} bytes, but only {} are mapped", i, spans[i].size,
           extents[i].size);
    }
  }
  return layout;
}

}  // namespace

std::unique_ptr<Export> exportLayout(Layout const& layout, std::string const& socketDir) {
  return Export::create(layout.memory, extentsOf(layout), describe(layout), socketDir);
}

ImportedLayout importLayout(std::string_view reference, Import::Options const& options) {
  std::shared_ptr<Import> const import = Import::open(reference, options);
  try {
    ImportedLayout imported{.layout = restore(*import), .onAnotherGpu = import->isOnAnotherGpu()};
    imported.layout.owner = import;
    return imported;
  } catch (std::bad_alloc const&) {
    throw;
  } catch (std::exception const& error) {
    fail(ErrorCode::Unsupported, "cannot use the layout of the peer's pool: {}", printable(error.what(), 400));
  }
}

}  // namespace kvferry::detail
