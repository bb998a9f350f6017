#include <malloc.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <unistd.h>

#include <csignal>

#include "kvferry/detail/host_network.hpp"
#include "transceiver/faults/harness/self.hpp"
#include "transceiver/faults/harness/worker.hpp"

namespace kvferry::test {
namespace {

class Servant {
 public:
  Reply operator()(Setup const& setup) {
    if (!setup.socketDir.str().empty()) hideSelf();
    return Text(worker_.emplace(setup).descriptor().toString());
  }

  Reply operator()(CanSee other) { return canSee(other.pid); }
  Reply operator()(AskListeners) { return Text(ownListeners()); }
  Reply operator()(AskUcxVersion) { return Text(detail::describeUcx().version); }
  Reply operator()(Isolate) { return Text(isolateSelf()); }
  Reply operator()(RunIp const& command) { return runIp(command.arguments.str()); }

  Reply operator()(Stop) {
    worker_.reset();
    return Nothing{};
  }

  template <class Request>
  Reply operator()(Request const& request) {
    if constexpr (std::is_same_v<typename Request::Reply, Nothing>) {
      worker_.value().run(request);
      return Nothing{};
    } else {
      return worker_.value().run(request);
    }
  }

 private:
  std::optional<Worker> worker_;
};

}  // namespace

int serveCommands(Memory memory) {
  // A suspended process would not notice that its input has closed.
  ::prctl(PR_SET_PDEATHSIG, SIGKILL);
  // Left alone, glibc raises this threshold, and then keeps megabytes of free memory at the top of each thread's arena.
  // malloc_trim() does not reach those, so they would count as resident.
  ::mallopt(M_TRIM_THRESHOLD, 128_KiB);
  if (memory.isCuda()) detail::freeBytes(memory);

  Servant servant;
  for (Command command;;) {
    auto const size = ::recv(STDIN_FILENO, &command, sizeof command, 0);
    if (size < 0 && errno == EINTR) continue;
    if (size <= 0) return 0;
    Reply reply;
    try {
      reply = std::visit(servant, command);
    } catch (std::exception const& error) {
      reply = Thrown{error.what()};
    }
    ::send(STDIN_FILENO, &reply, sizeof reply, MSG_NOSIGNAL);
  }
}

}  // namespace kvferry::test
