#include <algorithm>

#include "doctor/trials.hpp"
#include "kvferry/client.hpp"
#include "kvferry/detail/allocation.hpp"
#include "kvferry/detail/control.hpp"
#include "kvferry/detail/fail.hpp"
#include "kvferry/detail/pool_layout.hpp"
#include "kvferry/detail/socket.hpp"
#include "kvferry/transceiver.hpp"

namespace kvferry::tools {
namespace {

using detail::Address;
using detail::fail;
using detail::PeerDescription;
using detail::printable;

Address parsePeer(std::string_view text) {
  auto rest = text;
  if (rest.starts_with("http://") || rest.starts_with("https://")) {
    rest.remove_prefix(rest.find('/') + 2);
    rest = rest.substr(0, rest.find('/'));
  }
  auto address = Address::parse(rest);
  if (address.port == 0) {
    fail(ErrorCode::InvalidArgument, "--peer '{}' has no port: give the peer's --listen address, as HOST:PORT",
         printable(text));
  }
  return address;
}

bool isLocal(std::string const& host) { return detail::isLoopback(detail::addressTowards(host)); }

PeerDescription describe(std::string const& address, Duration timeout) {
  return detail::describePeer(address, detail::secretsFromEnvironment(), timeout);
}

/// The address in the tickets of the server whose HTTP API is at `address`. Nothing if that is something else.
std::optional<std::string> askOverHttp(std::string const& address, Duration timeout) {
  try {
    // The real token goes only to what asks for it in kvferry's own words.
    return Client(address, {.token = "none", .timeout = timeout, .insecure = true}).descriptor().address;
  } catch (Error const& error) {
    if (error.code() != ErrorCode::Unauthenticated) return std::nullopt;
  }
  try {
    return Client(address, {.timeout = timeout}).descriptor().address;
  } catch (Error const& error) {
    fail(error.code(), "{} is a server's HTTP API, not its --listen address, and it does not tell that address: {}",
         address, error.what());
  }
}

PeerDescription findPeer(PeerCheck& check, Duration timeout) {
  try {
    return describe(check.address, timeout);
  } catch (Error const& error) {
    auto const advertised = error.code() == ErrorCode::Protocol ? askOverHttp(check.address, timeout) : std::nullopt;
    if (!advertised) throw;
    check.httpAddress = std::exchange(check.address, *advertised);
  }
  if (detail::isLoopback(Address::parse(check.address).host) && !isLocal(Address::parse(check.httpAddress).host)) {
    check.advertisingProblem = fmt::format("its tickets name {}, which is loopback", printable(check.address));
    fail(ErrorCode::Unreachable, "the peer's transceiver cannot be reached from another host");
  }
  return describe(check.address, timeout);
}

std::string findAdvertisingProblem(std::string const& dialled, Descriptor const& peer, Duration timeout) {
  if (peer.address == dialled) return {};
  auto const named = "its tickets name " + printable(peer.address);
  if (detail::isLoopback(Address::parse(peer.address).host) && !isLocal(Address::parse(dialled).host)) {
    return named + ", which is loopback";
  }
  try {
    if (describe(peer.address, timeout).descriptor.incarnation == peer.incarnation) return {};
    return named + ", where another process answers";
  } catch (Error const& error) {
    return fmt::format("{}: {}", named, error.what());
  }
}

/// One block of the peer's own shard, which is all that a handshake needs.
Layout layoutLike(PeerDescription const& peer, Memory memory) {
  // Tiles may differ in size, so each group gets room for the largest, counted in cells.
  auto spec = peer.spec;
  detail::PoolShape shape{.blockSize = 1, .blocks = std::vector<std::uint32_t>(spec.groups.size(), 1)};
  for (std::size_t g = 0; g < spec.groups.size(); ++g) {
    spec.groups[g].tokensPerCell = 1;
    if (spec.groups[g].tiled) shape.blockSize = std::max(shape.blockSize, peer.blockSizes[g]);
  }
  auto const& topology = peer.descriptor.topology;
  auto const rank = peer.descriptor.rank;
  auto const bytes = std::max<Bytes>(detail::poolBytes(spec, topology, rank, shape), 1);
  auto const pool = detail::Allocation::exportable(memory, bytes);
  auto layout = detail::layOutPool(spec, topology, rank, shape, memory, pool->data());
  layout.spec = peer.spec;
  for (std::size_t g = 0; g < spec.groups.size(); ++g) {
    if (spec.groups[g].tiled) layout.groups[g].blockSize = peer.blockSizes[g];
  }
  layout.owner = pool;
  return layout;
}

void probe(PeerCheck& check, PeerDescription const& peer, TrialOptions const& options, Inventory const& inventory) {
  auto& trial = check.trial;
  bool const onGpu = peer.gpu && !inventory.gpus.empty();
  bool const nccl = std::ranges::count(peer.paths, "nccl") > 0;
  trial.memory = options.memory.value_or(onGpu ? Memory::cuda(0) : Memory::host());
  trial.asked = options.path.value_or(nccl ? Path::Nccl : Path::Auto);

  // UCX takes its interface from the listen address. With no secret here the peer has none either, and this end offers
  // nothing, so listening there is harmless.
  auto settings = options.transceiver;
  settings.listen = Address{detail::addressTowards(Address::parse(check.address).host)}.toString();
  settings.path = trial.asked;
  settings.insecure = true;
  Transceiver node(layoutLike(peer, trial.memory), settings);
  try {
    trial.route = node.probe(check.address, options.timeout);
    trial.rate = node.measure(check.address, options.timeout);
  } catch (Error const& error) {
    if (error.code() != ErrorCode::Timeout) throw;
    fail(error.code(), "the peer answers, but the data channel did not come up and carry test chunks: {}",
         error.what());
  }
}

}  // namespace

PeerCheck checkPeer(std::string_view address, TrialOptions const& options, Inventory const& inventory) {
  PeerCheck check{.address = parsePeer(address).toString()};
  try {
    auto const& peer = check.description.emplace(findPeer(check, options.timeout));
    check.advertisingProblem = findAdvertisingProblem(check.address, peer.descriptor, options.timeout);
    probe(check, peer, options, inventory);
  } catch (Error const& error) {
    check.trial.error = error;
  }
  return check;
}

PeerCheck askPeer(std::string_view address, Duration timeout) {
  PeerCheck check{.address = parsePeer(address).toString()};
  try {
    check.description = findPeer(check, timeout);
  } catch (Error const& error) {
    check.trial.error = error;
  }
  return check;
}

}  // namespace kvferry::tools
