#pragma once

#include <sys/types.h>

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "kvferry/link.hpp"
#include "kvferry/units.hpp"
#include "ucx/library.hpp"

/// All that depends on what UCX does not document. Each entry starts with the releases that it concerns. kvferry is
/// tested with 1.13 and 1.22, and "all" means that no release is known to do without it.
///
/// These shape the classes named, and so have no function here:
///
/// - All: UCX joins two workers' endpoints to each other in one connection. UcxLane dials and answers on two workers.
/// - All: it keeps a closed TCP endpoint's socket until its worker ends, unless DialledSockets has shut that down. See
///   UcxLane::retire.
/// - All: it keeps a record of every peer that a worker has had. See UcxLane::freshAnsweringWorker.
/// - All: a dead writer can block a shared-memory queue for good. See UcxLane::sameHostWorker.
/// - All: it crashes or aborts if a dialler vanishes during its handshake. See ReceivingEndpoint.
/// - All: it may raise no event when a GPU copy ends. See ReceivingEndpoint::pollInterval.
/// - All: it may search a full port range for ever. See PortRange::requireFree.
/// - Builds with assertions, such as Debian's 1.13: it aborts if an RDMA endpoint with keep-alives ends during its
///   handshake. See rdmaDiallingContext.
namespace kvferry::detail::transport::ucx {

/// All: UCX accepts a larger setting, but keeps the length of a shared-memory message in 16 bits.
inline constexpr Bytes kLargestSharedMemorySegment = 63_KiB;

/// The transports that UCX chose for an endpoint.
struct EndpointTransports {
  Link messages = Link::None;  ///< None if UCX's text, or the transport that it names, is not recognised.
  bool rdmaReads = false;      ///< Whether a rendezvous can be an RDMA read.
  bool cudaIpc = false;
};

/// All: ucp_ep_query does not tell a transport that carries data from one that only keeps the connection alive, so this
/// parses what ucp_ep_print_info writes.
EndpointTransports transportsOf(ucp_ep_h endpoint);
EndpointTransports parseEndpointInfo(std::string const& text);

/// All: UCX keeps a closed TCP endpoint for its peer's goodbye, and frees it on reading that. If unsent data had it
/// wait for room too, it then goes on to write to what it has freed. No goodbye is read from a socket that was shut
/// down first, and UCX takes that for a lost peer. No call gives an endpoint's sockets, so this finds them under /proc,
/// as those that began to connect in its worker's epoll sets. It finds none where the kernel does not list such sets.
class DialledSockets {
 public:
  /// Goes right before ucp_ep_create, and afterDialling() right after it.
  void beforeDialling(int workerFd);
  void afterDialling(int workerFd);

  /// Leaves alone what UCX has closed meanwhile. Data that the kernel has taken is still delivered.
  void shutDown();

 private:
  struct Socket {
    int fd = -1;
    ino_t inode = 0;
  };

  std::vector<int> earlier_;
  std::vector<Socket> sockets_;
};

struct ContextResources {
  /// Each as "TRANSPORT/DEVICE". Every context has one, so none means that UCX's text is not recognised.
  std::vector<std::string> devices;
  std::uint64_t rdmaDomains = 0;  ///< A bit for each memory domain with an RDMA device, by UCX's index.
};

/// All: no call lists a context's resources, so this parses what ucp_context_print_info writes.
ContextResources resourcesOf(ucp_context_h context);
ContextResources parseContextInfo(std::string const& text);

bool isRdma(std::string_view transport);

/// All: no call tells which memory domains hold a registration, but its packed key starts with a bit for each.
std::uint64_t domainsOf(ucp_context_h context, ucp_mem_h registration);

/// All: on mlx5, packing a registration's key for the first time can create more keys. A rendezvous does that without
/// the context's lock, and lanes' slots share a registration, so this packs it beforehand, under the lock.
inline void makeKeys(ucp_context_h context, ucp_mem_h registration) { domainsOf(context, registration); }

/// All: UCX warns of settings for a transport or a release that is absent, and of requests after a forced close.
bool isHarmlessWarning(std::string_view logLine);

/// All: a dead peer and one with no transport in common give the same status, and differ only in the log.
bool saysNoCommonTransport(std::string_view logLine);

/// All: UCX aborts on an address in a format that it does not know. 1.13 to 1.22 know the first two. Counts from 1.
inline unsigned addressFormat(std::string const& address) { return (static_cast<unsigned>(address.at(0)) & 0xfU) + 1; }
inline constexpr unsigned kNewestAddressFormat = 2;

/// All: UCX parses an address without knowing its length. The padding's set bits end each of the lists in it.
inline std::string paddedAddress(std::string const& address) { return address + std::string(4_KiB, '\xff'); }

/// Before 1.18: a transport's setting may have to be named without the transport's prefix, so both spellings are
/// tried. Returns whether UCX accepted either.
bool modifyConfig(ucp_config_t* config, std::string const& name, std::string const& value);

/// Recent releases, not 1.13: a setting is refused unless its module is loaded already.
void loadModules();

/// All: on being loaded, UCX takes over SIGHUP, to mean "log everything from now on".
void releaseHangUpSignal();

}  // namespace kvferry::detail::transport::ucx
