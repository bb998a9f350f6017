#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <string>
#include <string_view>

namespace kvferry::detail::transport {

/// What guards a signal's blobs and a chunk's header against damage.
std::uint32_t crc32Of(std::string_view bytes);

/// What the two ends of a channel tell each other: a flat JSON object of strings with a "type". A reader ignores the
/// fields and types that it does not know. Whatever is malformed or missing throws Protocol.
class ChannelSignal {
 public:
  explicit ChannelSignal(std::string type);
  static ChannelSignal decode(std::string const& bytes);
  std::string encode() const;

  ChannelSignal& setText(std::string const& name, std::string value);
  ChannelSignal& setNumber(std::string const& name, std::uint64_t value);

  /// Bytes for a library that trusts what it is given. They travel with a checksum.
  ChannelSignal& setBlob(std::string const& name, std::string_view value);

  std::string const& type() const { return text("type"); }
  bool has(std::string_view name) const { return fields_.contains(name); }
  std::string const& text(std::string_view name) const;
  std::uint64_t number(std::string_view name) const;
  bool flag(std::string_view name) const { return has(name) && number(name) != 0; }
  std::string blob(std::string const& name) const;

 private:
  ChannelSignal() = default;

  std::map<std::string, std::string, std::less<>> fields_;
};

}  // namespace kvferry::detail::transport
