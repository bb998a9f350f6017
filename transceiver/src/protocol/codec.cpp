#include <algorithm>
#include <type_traits>

#include "protocol/messages.hpp"
#include "protocol/packing.hpp"
#include "protocol/ticket_codec.hpp"

namespace kvferry::detail::wire {

template <>
struct AsText<Topology> {
  static auto format(Topology const& topology) { return topology.toString(); }
  static Topology parse(std::string const& text) { return Topology::parse(text); }
};

template <>
struct AsText<Path> {
  static auto format(Path path) { return toString(path); }
  static Path parse(std::string const& text) { return parsePath(text); }
};

template <>
struct AsText<Link> {
  static auto format(Link link) { return toString(link); }
  static Link parse(std::string const& text) {
    try {
      return parseLink(text);
    } catch (Error const&) {
      return Link::None;  // A later release may name new links.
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
  field("address", m.address); field("incarnation", m.incarnation); field("rank", m.rank);
  field("topology", m.topology));
KVFERRY_SCHEMA(Ticket, "ticket", field("id", m.id); field("ranks", m.ranks); field("tokens", m.tokens));
KVFERRY_SCHEMA(Route, "route", field("link", m.link); field("path", m.path); field("reason", m.reason));
KVFERRY_SCHEMA(BlockTable, "table", field("first", m.firstBlock); field.bulk("ids", m.ids); field("tokens", m.tokens));
KVFERRY_SCHEMA(Network, "network",
  field("always_encodes", m.alwaysEncodes); field("codec", m.codec); field("gpu_slots", m.gpuSlots);
  field("host", m.host); field("links", m.links); field("problem", m.problem); field("trusted", m.trusted));
KVFERRY_SCHEMA(Posting, "posting",
  field("cross_tokens", m.crossTokens); field("id", m.id); field.binary("input_digest", m.inputDigest);
  field.binary("payload", m.payload); field.binary("salt", m.salt); field("stretch_end", m.segmentEnd);
  field("tables", m.tables); field.binary("token_digest", m.tokenDigest); field("token_hash", m.tokenHash);
  field("tokens", m.tokens));
KVFERRY_SCHEMA(Identity, "identity",
  field("block_sizes", m.blockSizes); field("chunk_bytes", m.chunkBytes); field("descriptor", m.descriptor);
  field("gpu", m.gpu); field("lanes", m.lanes); field("network", m.network); field("paths", m.paths);
  field("spec", m.spec));

KVFERRY_SCHEMA(Unknown, "unknown", field.type(kName));
KVFERRY_SCHEMA(Ping, "ping", field.type(kName));
KVFERRY_SCHEMA(Pong, "pong", field.type(kName));
KVFERRY_SCHEMA(Goodbye, "goodbye", field("code", m.code); field("message", m.message); field.type(kName));
KVFERRY_SCHEMA(Signal, "signal", field.binary("bytes", m.bytes); field.type(kName));

KVFERRY_SCHEMA(Hello, "hello",
  field.peek("oldest", m.oldestVersion); if (m.oldestVersion <= kNewestVersion) field("identity", m.identity);
  field("inquiry", m.inquiry); field("newest", m.newestVersion); field("oldest", m.oldestVersion); field.type(kName));
KVFERRY_SCHEMA(Open, "open",
  field("host_slots", m.hostSlots); field("lanes", m.lanes); field("path", m.path); field.type(kName);
  field("without_tcp", m.withoutTcp));
KVFERRY_SCHEMA(Probe, "probe", field("bytes", m.bytes); field("lane", m.lane); field("tag", m.tag); field.type(kName));
KVFERRY_SCHEMA(Fetch, "fetch",
  field("attempt", m.attempt); field("cross_tokens", m.crossTokens); field("early", m.early); field("id", m.id);
  field.binary("input_digest", m.inputDigest); field("posted", m.posted); field("route", m.route);
  field.binary("salt", m.salt); field("sender", m.sender); field.binary("token_digest", m.tokenDigest);
  field("token_hash", m.tokenHash); field("tokens", m.tokens); field.type(kName));
KVFERRY_SCHEMA(Credit, "credit",
  field("attempt", m.attempt); field.binary("boxes", m.boxes); field("checksum", m.checksum); field("codec", m.codec);
  field("early", m.early); field("held", m.held); field("lane", m.lane); field("left", m.left); field("tag", m.tag);
  field.type(kName));
KVFERRY_SCHEMA(Go, "go", field("tag", m.tag); field.type(kName));
KVFERRY_SCHEMA(ChecksumRequest, "audit",
  field("attempt", m.attempt); field.binary("boxes", m.boxes); field("tag", m.tag); field.type(kName));
KVFERRY_SCHEMA(Check, "check", field("attempt", m.attempt); field.type(kName));
KVFERRY_SCHEMA(Finish, "finish",
  field("attempt", m.attempt); field("bytes", m.bytes); field("succeeded", m.succeeded); field.type(kName);
  field("wire_bytes", m.wireBytes));
KVFERRY_SCHEMA(Release, "release",
  field("after_fetch", m.afterFetch); field("id", m.id); field("incarnation", m.incarnation); field.type(kName));
KVFERRY_SCHEMA(Renew, "renew", field("id", m.id); field("incarnation", m.incarnation); field.type(kName));
KVFERRY_SCHEMA(Find, "lookup",
  field("id", m.id); field.binary("input_key", m.inputKey); field.binary("salt", m.salt); field("sender", m.sender);
  field.bulk("tokens", m.tokens); field.type(kName));
KVFERRY_SCHEMA(Drop, "drop", field("id", m.id); field.type(kName));

KVFERRY_SCHEMA(Welcome, "welcome",
  field("board", m.board); field("identity", m.identity); field("lookups", m.lookups); field("pool", m.pool);
  field("pool_problem", m.poolProblem); field.type(kName); field("version", m.version));
KVFERRY_SCHEMA(Found, "found", field("id", m.id); field("tokens", m.tokens); field.type(kName));
KVFERRY_SCHEMA(Grant, "grant",
  field("attempt", m.attempt); field.binary("payload", m.payload); field("ready", m.ready);
  field("stretch_end", m.segmentEnd); field("tables", m.tables); field.type(kName); field("vouched", m.vouched));
KVFERRY_SCHEMA(Segment, "stretch",
  field("attempt", m.attempt); field("end", m.end); field("tables", m.tables); field.type(kName));
KVFERRY_SCHEMA(Ready, "ready",
  field("attempt", m.attempt); field("begin", m.layers.begin); field("end", m.layers.end); field("tokens", m.tokens);
  field.type(kName));
KVFERRY_SCHEMA(ChecksumReply, "digest",
  field("attempt", m.attempt); field("checksum", m.checksum); field("tag", m.tag); field.type(kName));
KVFERRY_SCHEMA(Confirm, "confirm", field("attempt", m.attempt); field.binary("payload", m.payload); field.type(kName));
KVFERRY_SCHEMA(Refuse, "refuse",
  field("attempt", m.attempt); field("code", m.code); field("message", m.message); field.type(kName));
// clang-format on

namespace {

template <std::size_t Index = 0>
Message readMessage(std::string const& type, FieldReader& reader) {
  if constexpr (Index == std::variant_size_v<Message>) {
    return Unknown{};
  } else {
    using Type = std::variant_alternative_t<Index, Message>;
    if (type == Schema<Type>::kName) return reader.document<Type>();
    return readMessage<Index + 1>(type, reader);
  }
}

template <class T>
T readWhole(std::span<std::uint8_t const> bytes) {
  FieldReader reader(bytes);
  if (reader.bytesAfterMap() != 0) fail(ErrorCode::Protocol, "{} bytes follow its end", reader.bytesAfterMap());
  return reader.document<T>();
}

}  // namespace

std::vector<std::uint8_t> encode(Message const& message) {
  return std::visit([](auto const& value) { return FieldWriter::document(value); }, message);
}

Message decode(std::span<std::uint8_t const> frame) {
  std::string type;
  try {
    FieldReader reader(frame);
    reader("type", type);
    return readMessage(type, reader);
  } catch (Error const& error) {
    fail(ErrorCode::Protocol, "malformed {}message: {}", type.empty() ? "" : type + " ", error.what());
  }
}

std::vector<std::uint8_t> encodePosting(Posting const& posting) { return FieldWriter::document(posting); }

Posting decodePosting(std::span<std::uint8_t const> bytes) { return FieldReader(bytes).document<Posting>(); }

std::vector<std::uint8_t> encodeTicket(Ticket const& ticket) { return FieldWriter::document(ticket); }

Ticket decodeTicket(std::span<std::uint8_t const> bytes) { return readWhole<Ticket>(bytes); }

std::vector<std::uint8_t> encodeDescriptor(Descriptor const& descriptor) { return FieldWriter::document(descriptor); }

Descriptor decodeDescriptor(std::span<std::uint8_t const> bytes) { return readWhole<Descriptor>(bytes); }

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
