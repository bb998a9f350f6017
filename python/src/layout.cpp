#include "kvferry/layout.hpp"

#include <nanobind/ndarray.h>

#include <array>
#include <limits>
#include <set>

#include "arguments.hpp"
#include "kvferry/detail/fail.hpp"
#include "lifetime.hpp"

namespace kvferry::python {
namespace {

using namespace nb::literals;
using Array = nb::ndarray<>;
using Code = nb::dlpack::dtype_code;
using Dtype = nb::dlpack::dtype;

enum Axis : std::size_t { kBlock, kHead, kToken, kElement, kAxes };

constexpr Dtype dtypeOf(Code code, std::uint8_t bits) { return {static_cast<std::uint8_t>(code), bits, 1}; }

constexpr Dtype kByte = dtypeOf(Code::UInt, 8);
constexpr std::array<std::pair<std::string_view, Dtype>, 6> kFormats{{
    {"fp32", dtypeOf(Code::Float, 32)},
    {"fp16", dtypeOf(Code::Float, 16)},
    {"bf16", dtypeOf(Code::Bfloat, 16)},
    {"fp8", dtypeOf(Code::Float8_E4M3FN, 8)},
    {"fp8_e5m2", dtypeOf(Code::Float8_E5M2, 8)},
    {"int8", dtypeOf(Code::Int, 8)},
}};

std::optional<Dtype> dtypeOf(std::string_view format) {
  for (auto const& [name, dtype] : kFormats) {
    if (name == format) return dtype;
  }
  return std::nullopt;
}

std::string describe(Dtype dtype) {
  for (auto const& [name, known] : kFormats) {
    if (known == dtype) return std::string(name);
  }
  return fmt::format("{}-bit elements of another type", dtype.bits);
}

/// Unsigned integers stand for raw bits, which is how NumPy holds bf16 and FP8.
bool fits(Dtype given, std::string_view format) {
  auto const wanted = dtypeOf(format);
  return !wanted || given == *wanted || given == kByte || given == dtypeOf(Code::UInt, wanted->bits);
}

void flatten(nb::handle value, std::vector<nb::object>& tensors, int depth = 0) {
  constexpr int kDeepest = 3;
  if (depth < kDeepest && (nb::isinstance<nb::list>(value) || nb::isinstance<nb::tuple>(value))) {
    for (auto const item : value) flatten(item, tensors, depth + 1);
  } else {
    tensors.push_back(nb::borrow(value));
  }
}

/// One part of one layer, as the caller gave it.
class Tensor {
 public:
  Tensor(nb::handle object, std::string name) : name_(std::move(name)) {
    // Without conversion, since a converted copy would receive the cache in the tensor's place.
    if (!nb::try_cast(object, array_, false)) {
      nb::ndarray<nb::ro> readOnly;
      if (nb::try_cast(object, readOnly, false)) fail("is read-only");
      fail("is a {} that DLPack cannot export", nb::inst_name(object).c_str());
    }
    if (array_.ndim() != kAxes) fail("has {} dimensions, not [blocks, heads, tokens, elements]", array_.ndim());
  }

  Array const& array() const { return array_; }

  Memory memory() const {
    if (array_.device_type() == nb::device::cuda::value) return Memory::cuda(array_.device_id());
    if (array_.device_type() != nb::device::cpu::value && array_.device_type() != nb::device::cuda_host::value) {
      fail("is on DLPack device type {}, which is neither the host nor CUDA", array_.device_type());
    }
    return Memory::host();
  }

  std::uint32_t extent(Axis axis) const {
    auto const size = array_.shape(axis);
    if (size == 0 || size > std::numeric_limits<BlockId>::max()) fail("has a dimension of size {}", size);
    return static_cast<std::uint32_t>(size);
  }

  Region region(PartSpec const& part, Range heads) const {
    if (!fits(array_.dtype(), part.format)) fail("holds {}, not {}", describe(array_.dtype()), part.format);
    if (extent(kHead) != heads.size()) fail("has {} heads, but this rank holds {}", extent(kHead), heads.size());
    auto const cellBytes = extent(kElement) * itemBytes();
    if (cellBytes != part.cellBytes) fail("has {} bytes for each head and token, not {}", cellBytes, part.cellBytes);
    if (extent(kElement) > 1 && array_.stride(kElement) != 1) fail("has a last dimension that is not contiguous");
    return {array_.data(), stride(kBlock, cellBytes), stride(kHead, cellBytes), stride(kToken, cellBytes)};
  }

  template <class... Args>
  [[noreturn]] void fail(fmt::format_string<Args...> format, Args&&... args) const {
    detail::fail(ErrorCode::InvalidArgument, "the tensor for {} {}", name_,
                 fmt::format(format, std::forward<Args>(args)...));
  }

 private:
  Bytes itemBytes() const { return Bytes{array_.dtype().bits} * array_.dtype().lanes / 8; }

  Bytes stride(Axis axis, Bytes cellBytes) const {
    // Frameworks give an axis of size 1 any stride.
    if (extent(axis) == 1) return cellBytes;
    if (array_.stride(axis) < 0) fail("has a negative stride");
    return static_cast<Bytes>(array_.stride(axis)) * itemBytes();
  }

  std::string name_;
  Array array_;
};

/// Builds a layout from tensors, in the order group, layer, part.
class LayoutBuilder {
 public:
  LayoutBuilder(CacheSpec spec, Topology topology, Rank rank, nb::handle tensors)
      : layout_{.spec = std::move(spec), .topology = std::move(topology), .rank = rank},
        shard_(Shard::of(layout_.spec, layout_.topology, rank)) {
    flatten(tensors, objects_);
  }

  Layout build() && {
    requireCount();
    for (std::size_t group = 0; group < shard_.groups.size(); ++group) {
      layout_.groups.push_back(buildGroup(layout_.spec.groups[group], shard_.groups[group]));
    }
    layout_.owner = keepAlive(std::make_shared<std::vector<Array>>(std::move(arrays_)));
    layout_.validate();
    return std::move(layout_);
  }

 private:
  void requireCount() const {
    std::size_t count = 0;
    for (auto const& group : shard_.groups) count += group.layers.size() * group.heads.size();
    if (objects_.size() != count) {
      detail::fail(ErrorCode::InvalidArgument, "this rank needs {} tensors, one for each part of each layer, not {}",
                   count, objects_.size());
    }
  }

  GroupLayout buildGroup(GroupSpec const& spec, Shard::Group const& shard) {
    GroupLayout group{.blockSize = 1, .blocks = 1};
    std::set<void*> bases;
    for (auto layer = shard.layers.begin; layer < shard.layers.end; ++layer) {
      for (std::size_t part = 0; part < spec.parts.size(); ++part) {
        auto const tensor = take(fmt::format("part '{}' of layer {}", spec.parts[part].name, spec.layers[layer]));
        if (group.regions.empty()) group = {.blockSize = tensor.extent(kToken), .blocks = tensor.extent(kBlock)};
        if (tensor.extent(kToken) != group.blockSize || tensor.extent(kBlock) != group.blocks) {
          tensor.fail("has {} blocks of {} tokens, but the first of its group has {} of {}", tensor.extent(kBlock),
                      tensor.extent(kToken), group.blocks, group.blockSize);
        }
        group.regions.push_back(tensor.region(spec.parts[part], shard.heads[part]));
        if (!bases.insert(group.regions.back().base).second) tensor.fail("overlaps another of its group");
      }
    }
    return group;
  }

  Tensor take(std::string name) {
    Tensor tensor(objects_[arrays_.size()], std::move(name));
    if (arrays_.empty()) layout_.memory = tensor.memory();
    if (tensor.memory() != layout_.memory) {
      tensor.fail("is on {}, but the first is on {}", tensor.memory().toString(), layout_.memory.toString());
    }
    arrays_.push_back(tensor.array());
    return tensor;
  }

  Layout layout_;
  Shard shard_;
  std::vector<nb::object> objects_;
  std::vector<Array> arrays_;
};

nb::any exportRegion(Layout const& layout, GroupLayout const& group, Region const& region, std::uint32_t heads,
                     Bytes cellBytes, Dtype dtype) {
  auto const all = cellBytes | region.blockStride | region.headStride | region.tokenStride;
  if (all % (dtype.bits / 8U) != 0) dtype = kByte;
  Bytes const itemBytes = dtype.bits / 8U;
  auto const items = [&](Bytes bytes) { return static_cast<std::int64_t>(bytes / itemBytes); };
  nb::capsule const owner(new std::shared_ptr<void>(layout.owner),
                          [](void* pointer) noexcept { delete static_cast<std::shared_ptr<void>*>(pointer); });
  auto const cuda = layout.memory.isCuda();
  nb::ndarray<nb::array_api> array(region.base, {group.blocks, heads, group.blockSize, cellBytes / itemBytes}, owner,
                                   {items(region.blockStride), items(region.headStride), items(region.tokenStride), 1},
                                   dtype, cuda ? nb::device::cuda::value : nb::device::cpu::value,
                                   cuda ? layout.memory.device() : 0);
  return nb::borrow<nb::any>(array.cast(nb::rv_policy::reference));
}

std::vector<std::vector<nb::any>> exportGroup(Layout const& layout, std::size_t index, bool raw) {
  if (index >= layout.groups.size()) {
    detail::fail(ErrorCode::InvalidArgument, "there is no group {}: the spec has {}", index, layout.groups.size());
  }
  auto const& parts = layout.spec.groups[index].parts;
  auto const& group = layout.groups[index];
  auto const heads = Shard::of(layout.spec, layout.topology, layout.rank).groups[index].heads;
  std::vector<std::vector<nb::any>> layers(group.regions.size() / parts.size());
  for (std::size_t region = 0; region < group.regions.size(); ++region) {
    auto const part = region % parts.size();
    auto const dtype = raw ? kByte : dtypeOf(parts[part].format).value_or(kByte);
    layers[region / parts.size()].push_back(
        exportRegion(layout, group, group.regions[region], heads[part].size(), parts[part].cellBytes, dtype));
  }
  return layers;
}

}  // namespace

void bindLayout(nb::module_& module) {
  nb::class_<GroupLayout>(module, "GroupLayout")
      .def_ro("block_size", &GroupLayout::blockSize)
      .def_ro("blocks", &GroupLayout::blocks);

  nb::class_<Layout>(module, "Layout", "Where one rank's shard lies in memory.")
      .def(
          "__init__",
          [](Layout* self, CacheSpec const& spec, nb::handle tensors, nb::handle topology, Rank rank) {
            new (self) Layout(LayoutBuilder(spec, toTopology(topology), rank, tensors).build());
          },
          "spec"_a, "tensors"_a, nb::kw_only(), "topology"_a = nb::none(), "rank"_a = 0,
          nb::sig("def __init__(self, spec: CacheSpec, tensors: collections.abc.Sequence[object], *, "
                  "topology: Topology | str | None = None, rank: int = 0) -> None"),
          "Describes an engine's own tensors, and keeps them alive.\n\n"
          "Give one of shape [blocks, heads, tokens, elements] for each group, layer and part, in that order,\n"
          "in a flat or nested list. Only the last dimension has to be contiguous.")
      .def("tensors", &exportGroup, "group"_a = 0, nb::kw_only(), "raw"_a = false,
           "For each of the group's layers on this rank, each part, for torch.from_dlpack or numpy.from_dlpack.\n\n"
           "They have the shape [blocks, heads, tokens, elements], and keep the memory alive. With `raw`, or for a\n"
           "format that DLPack lacks, the elements are bytes.")
      .def_ro("spec", &Layout::spec)
      .def_ro("topology", &Layout::topology)
      .def_ro("rank", &Layout::rank)
      .def_ro("groups", &Layout::groups)
      .def_prop_ro("memory", [](Layout const& self) { return self.memory.toString(); });
}

}  // namespace kvferry::python
