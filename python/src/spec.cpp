#include <nanobind/operators.h>
#include <nanobind/stl/map.h>

#include "arguments.hpp"
#include "kvferry/detail/identity.hpp"
#include "kvferry/detail/model.hpp"
#include "kvferry/sizing.hpp"

namespace kvferry::python {
namespace {

using namespace nb::literals;

/// Also takes a torch.dtype or a numpy.dtype.
KvDtype toDtype(nb::handle value) {
  return parseKvDtype(nb::str(nb::str(value).attr("removeprefix")("torch.")).c_str());
}

void bindGroups(nb::module_& module) {
  nb::class_<PartSpec>(module, "PartSpec", "One array that each layer of a group keeps, such as K or V.")
      .def(nb::init<std::string, std::uint32_t, std::uint32_t, std::string>(), "name"_a, "heads"_a, "cell_bytes"_a,
           "format"_a)
      .def_ro("name", &PartSpec::name)
      .def_ro("heads", &PartSpec::heads)
      .def_ro("cell_bytes", &PartSpec::cellBytes)
      .def_ro("format", &PartSpec::format)
      .def("__hash__", [](PartSpec const& self) { return std::hash<std::string>()(self.name); })
      // NOLINTNEXTLINE(misc-redundant-expression): nanobind's spelling of operator==
      .def(nb::self == nb::self, nb::sig("def __eq__(self, other: object, /) -> bool"));

  nb::class_<GroupSpec>(module, "GroupSpec", "Layers that keep the same parts, and share a block table.")
      .def(
          "__init__",
          [](GroupSpec* self, std::string name, std::vector<std::uint32_t> layers, std::vector<PartSpec> parts,
             std::string_view retention, Tokens window, Tokens sinkTokens, bool tiled, std::uint32_t tokensPerCell,
             bool chunked) {
            auto const kept = detail::parseRetention(retention);
            new (self) GroupSpec{std::move(name), std::move(layers), std::move(parts), kept, window, sinkTokens,
                                 tiled,           tokensPerCell,     chunked};
          },
          "name"_a, "layers"_a, "parts"_a, nb::kw_only(), "retention"_a = "all", "window"_a = 0, "sink_tokens"_a = 0,
          "tiled"_a = false, "tokens_per_cell"_a = 1, "chunked"_a = false)
      .def_ro("name", &GroupSpec::name)
      .def_ro("layers", &GroupSpec::layers)
      .def_ro("parts", &GroupSpec::parts)
      .def_ro("retention", &GroupSpec::retention)
      .def_ro("window", &GroupSpec::window)
      .def_ro("sink_tokens", &GroupSpec::sinkTokens)
      .def_ro("tiled", &GroupSpec::tiled)
      .def_ro("tokens_per_cell", &GroupSpec::tokensPerCell)
      .def_ro("chunked", &GroupSpec::chunked)
      .def("__hash__", [](GroupSpec const& self) { return std::hash<std::string>()(self.name); })
      // NOLINTNEXTLINE(misc-redundant-expression): nanobind's spelling of operator==
      .def(nb::self == nb::self, nb::sig("def __eq__(self, other: object, /) -> bool"));
}

void bindCacheSpec(nb::module_& module) {
  nb::class_<CacheSpec>(module, "CacheSpec", "A model's whole cache. Two nodes transfer only if their specs agree.")
      .def(
          "__init__",
          [](CacheSpec* self, std::uint32_t layers, std::vector<GroupSpec> groups, std::string model,
             std::string revision, std::optional<detail::ModelIdentity> const& identity) {
            CacheSpec spec{std::move(model), std::move(revision), layers, std::move(groups),
                           identity.value_or(detail::ModelIdentity())};
            spec.validate();
            new (self) CacheSpec(std::move(spec));
          },
          "layers"_a, "groups"_a, nb::kw_only(), "model"_a = "", "revision"_a = "", "identity"_a = nb::none())
      .def_static(
          "from_model",
          [](nb::handle model, nb::handle dtype, std::string revision) {
            std::string const name = nb::str(model).c_str();
            auto const type = dtype.is_none() ? std::nullopt : std::optional(toDtype(dtype));
            ReleasedGil const released;
            auto spec = CacheSpec::fromModel(name, type);
            if (!revision.empty()) spec.revision = std::move(revision);
            return spec;
          },
          "model"_a, "dtype"_a = nb::none(), nb::kw_only(), "revision"_a = "",
          "From a built-in name, a model's folder or config file, or geometry such as "
          "'layers=2,kv_heads=8,head_size=64'.")
      .def_static(
          "attention",
          [](std::uint32_t layers, std::uint32_t kvHeads, std::uint32_t headSize, nb::handle dtype) {
            return CacheSpec::attention(layers, kvHeads, headSize, toDtype(dtype));
          },
          "layers"_a, "kv_heads"_a, "head_size"_a, "dtype"_a, "One group of K and V that keeps every token.")
      .def_static("from_json", &CacheSpec::fromJson, "json"_a)
      .def("to_json", &CacheSpec::toJson)
      .def_ro("model", &CacheSpec::model)
      .def_ro("revision", &CacheSpec::revision)
      .def_ro("layers", &CacheSpec::layers)
      .def_ro("groups", &CacheSpec::groups)
      .def_ro("identity", &CacheSpec::identity, "What decides the cache's values. Peers compare what both have.")
      .def("__repr__", [](CacheSpec const& self) { return "CacheSpec(" + self.toJson() + ")"; })
      .def("__hash__", [](CacheSpec const& self) { return std::hash<std::string>()(self.model); })
      // NOLINTNEXTLINE(misc-redundant-expression): nanobind's spelling of operator==
      .def(nb::self == nb::self, nb::sig("def __eq__(self, other: object, /) -> bool"));
}

void bindIdentity(nb::module_& module) {
  module.def(
      "identify",
      [](std::optional<nb::bytes> const& folder, std::optional<std::string> const& config) {
        std::string const path = folder ? std::string(folder->c_str(), folder->size()) : "";
        return withoutGil(detail::identifyCheckpoint, path, config);
      },
      "folder"_a.none(), "config"_a.none());
}

void bindTopology(nb::module_& module) {
  nb::class_<Topology>(module, "Topology", "How one side divides a model over its ranks.")
      .def(
          "__init__",
          [](Topology* self, std::uint32_t tp, std::uint32_t pp, std::uint32_t cp, bool attentionDp,
             std::optional<std::vector<std::uint32_t>> const& stageLayers, std::uint32_t cpInterleave) {
            new (self)
                Topology{tp, pp, cp, attentionDp, stageLayers.value_or(std::vector<std::uint32_t>()), cpInterleave};
          },
          nb::kw_only(), "tp"_a = 1, "pp"_a = 1, "cp"_a = 1, "attention_dp"_a = false, "stage_layers"_a = nb::none(),
          "cp_interleave"_a = 0)
      .def_static("parse", &Topology::parse, "text"_a, "Reads a text such as 'tp=4,pp=2'.")
      .def_ro("tp", &Topology::tp)
      .def_ro("pp", &Topology::pp)
      .def_ro("cp", &Topology::cp)
      .def_ro("attention_dp", &Topology::attentionDp)
      .def_ro("stage_layers", &Topology::stageLayers)
      .def_ro("cp_interleave", &Topology::cpInterleave)
      .def_prop_ro("ranks", &Topology::ranks)
      .def("__str__", &Topology::toString)
      .def("__hash__", [](Topology const& self) { return self.ranks(); })
      // NOLINTNEXTLINE(misc-redundant-expression): nanobind's spelling of operator==
      .def(nb::self == nb::self, nb::sig("def __eq__(self, other: object, /) -> bool"));

  nb::class_<Shard> shard(module, "Shard", "The layers and heads that one rank holds.");
  nb::class_<Shard::Group>(shard, "Group")
      .def_ro("layers", &Shard::Group::layers, "Indices into GroupSpec.layers.")
      .def_ro("heads", &Shard::Group::heads, "For each part.");
  shard
      .def_static(
          "of",
          [](CacheSpec const& spec, nb::handle topology, Rank rank) {
            return Shard::of(spec, toTopology(topology), rank);
          },
          "spec"_a, "topology"_a = nb::none(), "rank"_a = 0,
          nb::sig("def of(spec: CacheSpec, topology: Topology | str | None = None, rank: int = 0) -> Shard"))
      .def_ro("layers", &Shard::layers)
      .def_ro("groups", &Shard::groups);
}

void bindSizing(nb::module_& module) {
  nb::class_<CacheSize>(module, "CacheSize", "What a cache takes on one rank.")
      .def_ro("bytes_per_token", &CacheSize::bytesPerToken)
      .def_ro("cross_bytes_per_token", &CacheSize::crossBytesPerToken)
      .def_ro("state_bytes_per_request", &CacheSize::stateBytesPerRequest)
      .def("bytes_for", &CacheSize::bytesFor, "tokens"_a, "cross_tokens"_a = 0,
           "A whole request, with its state, and with windows honoured.");

  module.def(
      "size_of",
      [](CacheSpec const& spec, nb::handle topology, Rank rank) { return sizeOf(spec, toTopology(topology), rank); },
      "spec"_a, "topology"_a = nb::none(), "rank"_a = 0,
      nb::sig("def size_of(spec: CacheSpec, topology: Topology | str | None = None, rank: int = 0) -> CacheSize"),
      "The size of one rank's shard, and by default of the whole model.");
}

}  // namespace

void bindSpec(nb::module_& module) {
  bindGroups(module);
  bindCacheSpec(module);
  bindIdentity(module);
  bindTopology(module);
  bindSizing(module);
}

}  // namespace kvferry::python
