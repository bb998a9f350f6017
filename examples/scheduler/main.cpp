// Serves the same requests through a context and a generation scheduler in both flows, and checks every generated
// token against a run with no cache. The two would be separate processes; here one loop steps both.

#include <iostream>
#include <numeric>
#include <stdexcept>

#include "schedulers.hpp"

namespace {

/// Prompts of different lengths that start with the same 64 tokens, as if with a system prompt.
std::vector<Request> makeRequests() {
  std::vector<Request> requests;
  for (int i = 0; i < 24; ++i) {
    toy::Text prompt(70 + i * 37 % 130);
    std::iota(prompt.begin(), prompt.begin() + 64, 1);
    std::iota(prompt.begin() + 64, prompt.end(), 1000 * (i + 1));
    requests.push_back({kvferry::newTransferId(), prompt, prompt.size() + 5 + i});
  }
  return requests;
}

void serve(Flow flow, char const* name) {
  ContextScheduler context(flow);
  GenerationScheduler generation;
  std::map<std::string, Request> open;
  for (auto const& request : makeRequests()) {
    open.emplace(request.id, request);
    if (flow == Flow::GenerationFirst) {
      kvferry::Ticket const ticket{request.id, request.text.size(), {context.worker().node.descriptor()}};
      generation.submit(request, ticket);
    }
    context.submit(request);
  }

  std::size_t const requests = open.size();
  while (!open.empty() || !context.idle()) {
    for (auto const& ticket : context.step()) generation.submit(open.at(ticket.id), ticket);
    for (auto const& done : generation.step()) {
      Request const request = open.extract(done.id).mapped();
      if (done.text != toy::reference(request.text, request.finalLength)) {
        throw std::runtime_error("request " + done.id + " generated the wrong text");
      }
    }
  }

  for (Worker const* worker : {&context.worker(), &generation.worker()}) {
    auto const blocks = worker->cache.stats().blocks;
    if (blocks.free + blocks.cached != blocks.total) throw std::runtime_error("blocks are still held");
  }
  auto const fetches = generation.worker().node.status().fetches;
  std::cout << name << ": " << requests << " requests match the reference; moved "
            << kvferry::formatBytes(fetches.bytes) << ", skipped " << kvferry::formatBytes(fetches.skippedBytes)
            << " of cached prefixes\n";
}

}  // namespace

int main() try {
  serve(Flow::ContextFirst, "context first");
  serve(Flow::GenerationFirst, "generation first");
  return 0;
} catch (std::exception const& error) {
  std::cerr << "scheduler: " << error.what() << '\n';
  return 1;
}
