#pragma once

#include <string>
#include <vector>

#include "bindings.hpp"
#include "kvferry/kv_cache_manager.hpp"
#include "kvferry/ticket.hpp"
#include "lifetime.hpp"

namespace kvferry::python {

// Each of these throws InvalidArgument for a value that it cannot read.

/// Seconds, or a text such as "250ms".
Duration toDuration(nb::handle value);

inline std::optional<Duration> toOptionalDuration(nb::handle value) {
  return value.is_none() ? std::nullopt : std::optional(toDuration(value));
}

/// Bytes, or a text such as "4GiB".
Bytes toBytes(nb::handle value);

/// What Memory parses, PyTorch's "cpu", or a torch.device.
Memory toMemory(nb::handle value);

/// A text or an os.PathLike.
std::string toFileName(nb::handle value);

/// A Topology, its text, or None for one rank.
Topology toTopology(nb::handle value);

/// A torch.cuda.Stream, or a cudaStream_t as an integer.
CudaStream toStream(nb::handle value);

/// PyTorch's current stream on that GPU, or the default stream in a process that has not imported PyTorch.
CudaStream currentStream(Memory memory);

/// A stream, or a recorded torch.cuda.Event. For None, the current stream if the memory is a GPU's, and else nothing.
After toAfter(nb::handle work, Memory memory);

/// A sequence of integers, or a one-dimensional array of them.
std::vector<std::int32_t> toIds(nb::handle value, std::string_view what);

inline std::vector<TokenId> toTokens(nb::handle value) { return toIds(value, "token ids"); }

/// Calls `use`, without the GIL, with a count or with token ids, whichever `tokens` is.
template <class Use>
auto withTokens(nb::handle tokens, Use use) {
  Tokens count = 0;
  auto const counted = nb::try_cast(tokens, count, false);
  auto const ids = counted ? std::vector<TokenId>() : toTokens(tokens);
  ReleasedGil const released;
  return counted ? use(count) : use(std::span<TokenId const>(ids));
}

/// A range of layers, or one layer's number.
Range toLayers(nb::handle value);

std::string toPayload(nb::handle value);

/// Descriptors, or their texts.
std::vector<Descriptor> toDescriptors(nb::handle value);

/// KvCacheManager::prefixes, which Python only passes on.
struct Prefixes {
  ProcessLocal<PrefixSource> source;
};

using Options = nb::typed<nb::dict, nb::str, nb::object>;

/// Reads keyword arguments into a struct of options. None leaves an option at its default.
class OptionReader {
 public:
  explicit OptionReader(nb::dict options) : options_(std::move(options)) {}

  template <class Field, class Convert>
  void read(char const* name, Field& field, Convert convert) {
    auto const value = take(name);
    if (value.is_none()) return;
    try {
      field = convert(value);
    } catch (nb::cast_error const&) {
      failOption(name, value, "it has the wrong type, or is out of range");
    } catch (Error const& error) {
      failOption(name, value, error.what());
    }
  }

  template <class Field>
  void read(char const* name, Field& field) {
    read(name, field, [](nb::handle value) { return nb::cast<Field>(value); });
  }

  /// Throws InvalidArgument if there is an option that was not read.
  void finish() const;

 private:
  nb::object take(char const* name);
  [[noreturn]] static void failOption(char const* name, nb::handle value, char const* reason);

  nb::dict options_;
  std::vector<std::string> known_;
};

/// The options that `read(reader, options)` takes from `given`. Any other is refused.
template <class Struct>
Struct readOptions(nb::dict const& given, auto read) {
  Struct options;
  OptionReader reader(given);
  read(reader, options);
  reader.finish();
  return options;
}

}  // namespace kvferry::python
