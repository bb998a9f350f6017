#include "ucx/route.hpp"

#include <sstream>

#include "ucx/context.hpp"

namespace kvferry::detail::ucx {
namespace {

Link linkOf(std::string_view transport) {
  if (transport == "tcp") return Link::Tcp;
  return isRdma(transport) ? Link::Rdma : Link::SharedMemory;
}

}  // namespace

// ucp_ep_query is missing from early releases, and does not tell a transport that carries data from one that only
// keeps the connection alive. Every release prints "#  lane[0]:  2:tcp/lo.0 md[1] -> md[1]/tcp/sysdev[255] am
// rma_bw#0".
Route routeOf(ucp_ep_h endpoint) {
  Route route;
  std::istringstream lines(printed([&](std::FILE* stream) { ucp_ep_print_info(endpoint, stream); }));
  for (std::string line; std::getline(lines, line);) {
    auto const slash = line.find('/');
    if (line.find(" lane[") == std::string::npos || slash == std::string::npos) continue;
    auto const start = line.rfind(':', slash) + 1;
    auto const transport = line.substr(start, slash - start);
    bool const bulk = line.find(" rma_bw#") != std::string::npos;
    if ((line + ' ').find(" am ") != std::string::npos) route.messages = linkOf(transport);
    route.rdmaReads |= bulk && isRdma(transport);
    route.cudaIpc |= bulk && transport == "cuda_ipc";
  }
  return route;
}

}  // namespace kvferry::detail::ucx
