#include "channel/signal.hpp"

#include <boost/crc.hpp>
#include <nlohmann/json.hpp>

#include "kvferry/detail/fail.hpp"
#include "kvferry/detail/text.hpp"
#include "kvferry/units.hpp"

namespace kvferry::detail::transport {
namespace {

constexpr Bytes kLargestSignal = 1_MiB;

std::uint32_t checksum(std::string_view bytes) {
  boost::crc_32_type crc;
  crc.process_bytes(bytes.data(), bytes.size());
  return crc.checksum();
}

template <class Number>
Number parseField(std::string_view name, std::string_view digits, int base) {
  auto const value = toNumber<Number>(digits, base);
  if (!value) fail(ErrorCode::Protocol, "the peer's channel signal has a malformed '{}'", name);
  return *value;
}

}  // namespace

ChannelSignal::ChannelSignal(std::string type) { fields_["type"] = std::move(type); }

ChannelSignal ChannelSignal::decode(std::string const& bytes) {
  if (bytes.size() > kLargestSignal) fail(ErrorCode::Protocol, "the peer sent a {}-byte channel signal", bytes.size());
  auto const json = nlohmann::json::parse(bytes, nullptr, /*allow_exceptions=*/false);
  if (!json.is_object())
    fail(ErrorCode::Protocol, "the peer sent a malformed channel signal: {}", printable(bytes, 40));
  ChannelSignal signal;
  for (auto const& field : json.items()) {
    if (field.value().is_string()) signal.fields_[field.key()] = field.value().get<std::string>();
  }
  return signal;
}

std::string ChannelSignal::encode() const {
  return nlohmann::json(fields_).dump(-1, ' ', false, nlohmann::json::error_handler_t::replace);
}

ChannelSignal& ChannelSignal::setText(std::string const& name, std::string value) {
  fields_[name] = std::move(value);
  return *this;
}

ChannelSignal& ChannelSignal::setNumber(std::string const& name, std::uint64_t value) {
  return setText(name, std::to_string(value));
}

ChannelSignal& ChannelSignal::setBlob(std::string const& name, std::string_view value) {
  std::string hex;
  for (char const byte : value) hex += fmt::format("{:02x}", static_cast<unsigned char>(byte));
  return setText(name, std::move(hex)).setNumber(name + "_crc", checksum(value));
}

std::string const& ChannelSignal::text(std::string_view name) const {
  auto const found = fields_.find(name);
  if (found == fields_.end()) fail(ErrorCode::Protocol, "the peer's channel signal lacks '{}'", name);
  return found->second;
}

std::uint64_t ChannelSignal::number(std::string_view name) const {
  return parseField<std::uint64_t>(name, text(name), 10);
}

std::string ChannelSignal::blob(std::string const& name) const {
  std::string_view const hex = text(name);
  std::string bytes;
  for (std::size_t i = 0; i < hex.size(); i += 2) {
    bytes += static_cast<char>(parseField<unsigned char>(name, hex.substr(i, 2), 16));
  }
  if (checksum(bytes) != number(name + "_crc")) fail(ErrorCode::Protocol, "the peer's '{}' fails its checksum", name);
  return bytes;
}

}  // namespace kvferry::detail::transport
