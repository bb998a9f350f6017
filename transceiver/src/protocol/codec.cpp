#include <algorithm>
#include <type_traits>

#include "protocol/messages.hpp"
#include "protocol/packing.hpp"
#include "protocol/ticket_codec.hpp"

namespace kvferry::detail::wire {

template <>
struct Scalar<Topology> {
  static Json pack(Topology const& topology) { return topology.toString(); }
  static Topology unpack(Json const& json) { return Topology::parse(unpacked<std::string>(json)); }
};

template <>
struct Scalar<Path> {
  static Json pack(Path path) { return toString(path); }
  static Path unpack(Json const& json) { return parsePath(unpacked<std::string>(json)); }
};

template <>
struct Scalar<Link> {
  static Json pack(Link link) { return toString(link); }
  static Link unpack(Json const& json) {
    auto const name = unpacked<std::string>(json);
    try {
      return parseLink(name);
    } catch (Error const&) {
      return Link::None;  // The sender only reports it, so a later release may name new links.
    }
  }
};

// Boxes go on the wire as they lie in memory.
static_assert(sizeof(Box) == 11 * sizeof(std::uint32_t) && std::has_unique_object_representations_v<Box>);

#define KVFERRY_SCHEMA(Type, name, ...)                                                         \
  template <>                                                                                   \
  struct Schema<Type> {                                                                         \
    static constexpr std::string_view kName = name;                                             \
    static void fields([[maybe_unused]] auto& field, [[maybe_unused]] auto& m) { __VA_ARGS__; } \
  }

// clang-format off
KVFERRY_SCHEMA(Descriptor, "descriptor",
  field("address", m.address); field("topology", m.topology); field("rank", m.rank);
  field("incarnation", m.incarnation));
KVFERRY_SCHEMA(Ticket, "ticket", field("id", m.id); field("tokens", m.tokens); field("ranks", m.ranks));
KVFERRY_SCHEMA(Route, "route", field("path", m.path); field("link", m.link); field("reason", m.reason));
KVFERRY_SCHEMA(BlockTable, "table", field.bulk("ids", m.ids); field("first", m.firstBlock); field("tokens", m.tokens));
KVFERRY_SCHEMA(Identity, "identity",
  field("descriptor", m.descriptor); field("spec", m.spec); field("block_sizes", m.blockSizes); field("gpu", m.gpu);
  field("paths", m.paths); field("lanes", m.lanes); field("chunk_bytes", m.chunkBytes));

KVFERRY_SCHEMA(Unknown, "unknown");
KVFERRY_SCHEMA(Ping, "ping");
KVFERRY_SCHEMA(Pong, "pong");
KVFERRY_SCHEMA(Goodbye, "goodbye", field("code", m.code); field("message", m.message));
KVFERRY_SCHEMA(Signal, "signal", field.binary("bytes", m.bytes));

KVFERRY_SCHEMA(Hello, "hello",
  field("oldest", m.oldestVersion); field("newest", m.newestVersion);
  if (m.oldestVersion <= kNewestVersion) field("identity", m.identity);
  field("inquiry", m.inquiry));
KVFERRY_SCHEMA(Open, "open", field("lanes", m.lanes));
KVFERRY_SCHEMA(Fetch, "fetch",
  field("attempt", m.attempt); field("id", m.id); field("sender", m.sender); field("tokens", m.tokens);
  field("cross_tokens", m.crossTokens); field.binary("salt", m.salt); field("token_hash", m.tokenHash);
  field("route", m.route); field.binary("token_digest", m.tokenDigest); field.binary("input_digest", m.inputDigest));
KVFERRY_SCHEMA(Credit, "credit",
  field("attempt", m.attempt); field("tag", m.tag); field("lane", m.lane); field.binary("boxes", m.boxes);
  field("checksum", m.checksum));
KVFERRY_SCHEMA(Audit, "audit", field("attempt", m.attempt); field("tag", m.tag); field.binary("boxes", m.boxes));
KVFERRY_SCHEMA(Check, "check", field("attempt", m.attempt));
KVFERRY_SCHEMA(Finish, "finish", field("attempt", m.attempt); field("succeeded", m.succeeded); field("bytes", m.bytes));
KVFERRY_SCHEMA(Release, "release", field("id", m.id); field("incarnation", m.incarnation));
KVFERRY_SCHEMA(Renew, "renew", field("id", m.id); field("incarnation", m.incarnation));

KVFERRY_SCHEMA(Welcome, "welcome",
  field("version", m.version); field("identity", m.identity); field("pool", m.pool);
  field("pool_problem", m.poolProblem));
KVFERRY_SCHEMA(Grant, "grant",
  field("attempt", m.attempt); field("ready", m.ready); field("tables", m.tables); field("stretch_end", m.stretchEnd);
  field("vouched", m.vouched));
KVFERRY_SCHEMA(Stretch, "stretch", field("attempt", m.attempt); field("end", m.end); field("tables", m.tables));
KVFERRY_SCHEMA(Ready, "ready",
  field("attempt", m.attempt); field("begin", m.layers.begin); field("end", m.layers.end); field("tokens", m.tokens));
KVFERRY_SCHEMA(Digest, "digest", field("attempt", m.attempt); field("tag", m.tag); field("checksum", m.checksum));
KVFERRY_SCHEMA(Confirm, "confirm", field("attempt", m.attempt); field.binary("payload", m.payload));
KVFERRY_SCHEMA(Refuse, "refuse", field("attempt", m.attempt); field("code", m.code); field("message", m.message));
// clang-format on

namespace {

template <std::size_t Index = 0>
Message unpackMessage(std::string const& type, Json const& json, ByteSpan tail) {
  if constexpr (Index == std::variant_size_v<Message>) {
    return Unknown{};
  } else {
    using Type = std::variant_alternative_t<Index, Message>;
    if (type == Schema<Type>::kName) return unpacked<Type>(json, tail);
    return unpackMessage<Index + 1>(type, json, tail);
  }
}

}  // namespace

std::vector<std::uint8_t> encode(Message const& message) {
  return std::visit(
      []<class Type>(Type const& value) {
        auto type = Json::object();
        type["type"] = Schema<Type>::kName;
        return writeDocument(value, std::move(type));
      },
      message);
}

Message decode(std::span<std::uint8_t const> frame) {
  std::string type;
  try {
    auto const json = takeValue(frame);
    Document document;
    FieldReader{json, document}("type", type);
    return unpackMessage(type, json, frame);
  } catch (Error const& error) {
    fail(ErrorCode::Protocol, "malformed {}message: {}", type.empty() ? "" : type + " ", error.what());
  }
}

std::vector<std::uint8_t> encodeTicket(Ticket const& ticket) { return writeDocument(ticket); }

Ticket decodeTicket(std::span<std::uint8_t const> bytes) { return readDocument<Ticket>(bytes); }

std::vector<std::uint8_t> encodeDescriptor(Descriptor const& descriptor) { return writeDocument(descriptor); }

Descriptor decodeDescriptor(std::span<std::uint8_t const> bytes) { return readDocument<Descriptor>(bytes); }

Error remoteError(std::string const& code, std::string const& message) {
  auto const known = parseErrorCode(code);
  if (!known) return makeError(ErrorCode::Protocol, "{}: {}", printable(code), printable(message, 1000));
  // DeviceFault tells a caller that its own blocks are unsafe, which a peer's fault does not make them.
  return {*known == ErrorCode::DeviceFault ? ErrorCode::Closed : *known, printable(message, 1000)};
}

void checkTransferId(std::string_view id) {
  if (id.empty() || id.size() > 256 || !std::all_of(id.begin(), id.end(), [](char c) { return c > ' ' && c <= '~'; })) {
    fail(ErrorCode::InvalidArgument, "a transfer id has 1 to 256 printable characters and no spaces, unlike '{}'",
         printable(id));
  }
}

}  // namespace kvferry::detail::wire
