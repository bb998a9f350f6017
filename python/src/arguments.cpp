#include "arguments.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>
#include <nanobind/stl/filesystem.h>

#include <algorithm>
#include <cmath>

#include "kvferry/detail/fail.hpp"
#include "kvferry/detail/gate.hpp"

namespace kvferry::python {
namespace {

using detail::fail;

/// Ten years: long enough to stand for infinity, and safe to add to a clock.
constexpr double kMostSeconds = 3.2e8;

std::string describe(nb::handle value) { return detail::printable(nb::repr(value).c_str()); }

/// Keeps a torch.cuda.Event alive for as long as it is waited for.
After afterEvent(nb::handle event, Memory memory) {
  releaseDropped();
  std::uintptr_t address = 0;
  if (!nb::try_cast(event.attr("cuda_event"), address, false) || address == 0) {
    fail(ErrorCode::InvalidArgument, "{} has not been recorded", describe(event));
  }
  auto gate = detail::Gate::capture(reinterpret_cast<CudaEvent>(address), memory);
  if (!gate) return {};  // It has happened already.
  auto owner = keepAlive(std::make_shared<nb::object>(nb::borrow(event)));
  return After::condition([gate = std::move(gate), owner = std::move(owner)] { return gate->isOpen(); });
}

}  // namespace

Duration toDuration(nb::handle value) {
  if (nb::isinstance<nb::str>(value)) return parseDuration(nb::cast<std::string_view>(value));
  double seconds = 0;
  if (!nb::try_cast(value, seconds) || std::isnan(seconds) || seconds < 0) {
    fail(ErrorCode::InvalidArgument, "{} is not a duration: give seconds, or a text such as '250ms'", describe(value));
  }
  return std::chrono::duration_cast<Duration>(std::chrono::duration<double>(std::min(seconds, kMostSeconds)));
}

Bytes toBytes(nb::handle value) {
  if (nb::isinstance<nb::str>(value)) return parseBytes(nb::cast<std::string_view>(value));
  Bytes bytes = 0;
  if (!nb::try_cast(value, bytes)) {
    fail(ErrorCode::InvalidArgument, "{} is not a size: give bytes, or a text such as '4GiB'", describe(value));
  }
  return bytes;
}

Memory toMemory(nb::handle value) {
  nb::str const text(value);
  std::string_view const name = text.c_str();
  return name == "cpu" ? Memory::host() : Memory(name);
}

Topology toTopology(nb::handle value) {
  if (value.is_none()) return {};
  if (nb::isinstance<Topology>(value)) return nb::cast<Topology>(value);
  return Topology::parse(nb::str(value).c_str());
}

CudaStream toStream(nb::handle value) {
  std::uintptr_t address = 0;
  if (!nb::try_cast(nb::getattr(value, "cuda_stream", value), address, false)) {
    fail(ErrorCode::InvalidArgument, "{} is not a torch.cuda.Stream or a stream's handle", describe(value));
  }
  return reinterpret_cast<CudaStream>(address);
}

CudaStream currentStream(Memory memory) {
  auto const torch = nb::module_::import_("sys").attr("modules").attr("get")("torch");
  if (torch.is_none() || !nb::cast<bool>(torch.attr("cuda").attr("is_initialized")())) return nullptr;
  return toStream(torch.attr("cuda").attr("current_stream")(memory.device()));
}

After toAfter(nb::handle work, Memory memory) {
  if (nb::hasattr(work, "cuda_event")) return afterEvent(work, memory);
  if (!work.is_none()) return toStream(work);
  return memory.isCuda() ? After(currentStream(memory)) : After();
}

std::vector<std::int32_t> toIds(nb::handle value, std::string_view what) {
  // One call, where iterating over a tensor would make a tensor for each id.
  auto const items = nb::hasattr(value, "tolist") ? value.attr("tolist")() : nb::borrow(value);
  std::vector<std::int32_t> ids;
  if (!nb::try_cast(items, ids))
    fail(ErrorCode::InvalidArgument, "{} must be a flat sequence of 32-bit integers", what);
  return ids;
}

Range toLayers(nb::handle value) {
  Range layers;
  if (nb::try_cast(value, layers.begin)) return {layers.begin, layers.begin + 1};
  if (!PyRange_Check(value.ptr()) || !value.attr("step").equal(nb::int_(1)) ||
      !nb::try_cast(value.attr("start"), layers.begin) || !nb::try_cast(value.attr("stop"), layers.end)) {
    fail(ErrorCode::InvalidArgument, "{} is not a layer's number or a range of them", describe(value));
  }
  return layers;
}

std::string toFileName(nb::handle value) { return nb::cast<std::filesystem::path>(value).string(); }

std::vector<Descriptor> toDescriptors(nb::handle value) {
  auto const refuse = [] {
    throw Error(ErrorCode::InvalidArgument, "the ranks must be a list of descriptors, or of their texts");
  };
  if (nb::isinstance<nb::str>(value) || !nb::isinstance<nb::iterable>(value)) refuse();
  std::vector<Descriptor> descriptors;
  for (auto const item : value) {
    if (nb::isinstance<nb::str>(item)) {
      descriptors.push_back(Descriptor::parse(nb::cast<std::string>(item)));
    } else if (!nb::try_cast(item, descriptors.emplace_back())) {
      refuse();
    }
  }
  return descriptors;
}

std::string toPayload(nb::handle value) {
  if (!nb::isinstance<nb::bytes>(value)) fail(ErrorCode::InvalidArgument, "a payload must be bytes");
  auto const bytes = nb::borrow<nb::bytes>(value);
  return {bytes.c_str(), bytes.size()};
}

nb::object OptionReader::take(char const* name) {
  known_.emplace_back(name);
  return options_.attr("get")(name);
}

void OptionReader::failOption(char const* name, nb::handle value, char const* reason) {
  // A secret must not reach a log.
  std::string_view const option = name;
  auto const shown = option.starts_with("secret") || option == "token" ? "..." : describe(value);
  fail(ErrorCode::InvalidArgument, "cannot use {}={}: {}", name, shown, reason);
}

void OptionReader::finish() const {
  for (auto const& [key, value] : options_) {
    if (std::ranges::find(known_, nb::str(key).c_str()) == known_.end()) {
      fail(ErrorCode::InvalidArgument, "there is no option {}; there are {}", describe(key), fmt::join(known_, ", "));
    }
  }
}

}  // namespace kvferry::python
