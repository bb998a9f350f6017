#include "channel/signal.hpp"

#include <boost/crc.hpp>
#include <nlohmann/json.hpp>

#include <boost/algorithm/hex.hpp>
#include "kvferry/detail/fail.hpp"
#include "kvferry/detail/text.hpp"
#include "kvferry/units.hpp"

namespace kvferry::detail::transport {
namespace {

constexpr Bytes kLargestSignal = 1_MiB;

[[noreturn]] void failMalformed(std::string_view name) {
  fail(ErrorCode::Protocol, "the peer's channel signal has a malformed '{}'", name);
}

}  // namespace

std::uint32_t crc32Of(std::string_view bytes) {
  boost::crc_32_type crc;
  crc.process_bytes(bytes.data(), bytes.size());
  return crc.checksum();
}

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
  return setText(name, boost::algorithm::hex_lower(std::string(value))).setNumber(name + "_crc", crc32Of(value));
}

std::string const& ChannelSignal::text(std::string_view name) const {
  auto const found = fields_.find(name);
  if (found == fields_.end()) fail(ErrorCode::Protocol, "the peer's channel signal lacks '{}'", name);
  return found->second;
}

std::uint64_t ChannelSignal::number(std::string_view name) const {
  if (auto const value = toNumber<std::uint64_t>(text(name))) return *value;
  failMalformed(name);
}

std::string ChannelSignal::blob(std::string const& name) const try {
  auto bytes = boost::algorithm::unhex(text(name));
  if (crc32Of(bytes) != number(name + "_crc")) fail(ErrorCode::Protocol, "the peer's '{}' fails its checksum", name);
  return bytes;
} catch (boost::algorithm::hex_decode_error const&) {
  failMalformed(name);
}

}  // namespace kvferry::detail::transport
