#include "kvferry/transceiver.hpp"

#include "arguments.hpp"
#include "lifetime.hpp"

// The blocking calls here take short timeouts: kvferry.Transceiver loops over them, which lets Python handle signals.

namespace kvferry::python {
namespace {

using namespace nb::literals;
using Node = ProcessLocal<Transceiver>;

struct Handle {
  ProcessLocal<Transfer> transfer;
  Memory memory;
};

std::vector<Link> toLinks(nb::handle value) {
  std::vector<Link> links;
  for (auto const& name : nb::cast<std::vector<std::string>>(value)) links.push_back(parseLink(name));
  return links;
}

TransceiverOptions toOptions(nb::dict const& given) {
  TransceiverOptions options;
  OptionReader reader(given);
  reader.read("listen", options.listen);
  reader.read("advertise", options.advertise);
  reader.read("data_interface", options.dataInterface);
  reader.read("data_ports", options.dataPorts);
  reader.read("path", options.path, [](nb::handle value) { return parsePath(nb::cast<std::string>(value)); });
  reader.read("require_links", options.requireLinks, toLinks);
  reader.read("secrets", options.secrets);
  reader.read("insecure", options.insecure);
  reader.read("checksum", options.checksum);
  reader.read("lease", options.lease, toDuration);
  reader.read("max_lease", options.maxLease, toDuration);
  reader.read("timeout", options.timeout, toDuration);
  reader.read("peer_timeout", options.peerTimeout, toDuration);
  reader.read("lanes", options.lanes);
  reader.read("chunk_bytes", options.chunkBytes, toBytes);
  reader.read("staging_bytes", options.stagingBytes, toBytes);
  reader.read("fallback_bytes", options.fallbackBytes, toBytes);
  reader.read("max_sms", options.maxSms);
  reader.read("max_transfers", options.maxTransfers);
  reader.finish();
  return options;
}

std::optional<Duration> toOptionalDuration(nb::handle value) {
  return value.is_none() ? std::nullopt : std::optional(toDuration(value));
}

Handle offer(Node const& node, std::string id, Blocks blocks, nb::handle after, nb::handle lease, nb::handle payload,
             bool streaming) {
  auto const memory = node->layout().memory;
  OfferOptions options{toAfter(after, memory), toOptionalDuration(lease), toPayload(payload), streaming};
  ReleasedGil const released;
  return {ProcessLocal(node->offer(std::move(id), std::move(blocks), std::move(options))), memory};
}

Handle fetch(Node const& node, Ticket ticket, Blocks blocks, Tokens skipTokens, nb::handle after, nb::handle timeout) {
  auto const memory = node->layout().memory;
  FetchOptions options{skipTokens, toAfter(after, memory), toOptionalDuration(timeout)};
  ReleasedGil const released;
  return {ProcessLocal(node->fetch(std::move(ticket), std::move(blocks), std::move(options))), memory};
}

void markReady(Handle const& self, nb::handle layers, std::optional<Tokens> tokens, nb::handle after,
               nb::handle payload) {
  ReadyOptions options{.tokens = tokens, .after = toAfter(after, self.memory)};
  if (!layers.is_none()) options.layers = toLayers(layers);
  if (!payload.is_none()) options.payload = toPayload(payload);
  ReleasedGil const released;
  self.transfer->markReady(std::move(options));
}

void bindHandle(nb::module_& module) {
  nb::class_<Handle>(module, "Handle")
      .def_prop_ro("kind", [](Handle const& self) { return self.transfer->kind(); })
      .def_prop_ro("ticket", [](Handle const& self) -> Ticket { return self.transfer->ticket(); })
      .def("cancel", [](Handle const& self) { self.transfer->cancel(); })
      .def("mark_ready", &markReady, "layers"_a.none(), "tokens"_a.none(), "after"_a.none(), "payload"_a.none())
      .def("wait",
           [](Handle const& self, nb::handle seconds) {
             auto const timeout = toDuration(seconds);
             ReleasedGil const released;
             return self.transfer->wait(timeout);
           })
      .def("wait_for_layer", [](Handle const& self, std::uint32_t layer, nb::handle seconds) {
        auto const timeout = toDuration(seconds);
        ReleasedGil const released;
        return self.transfer->waitForLayer(layer, timeout);
      });
}

void bindNode(nb::module_& module) {
  using Released = nb::call_guard<ReleasedGil>;
  nb::class_<Node>(module, "Node")
      .def("__init__",
           [](Node* self, Layout const& layout, Options const& given) {
             auto const options = toOptions(given);
             ReleasedGil const released;
             new (self) Node(Transceiver(layout, options));
           })
      .def_prop_ro("layout", [](Node const& self) { return self->layout(); })
      .def_prop_ro("descriptor", [](Node const& self) { return self->descriptor(); })
      .def_prop_ro("listen_address", [](Node const& self) { return self->listenAddress(); })
      .def_prop_ro("poll_fd", [](Node const& self) { return self->pollFd(); })
      .def("offer", &offer, "id"_a, "blocks"_a, "after"_a.none(), "lease"_a.none(), "payload"_a, "streaming"_a)
      .def("fetch", &fetch, "ticket"_a, "blocks"_a, "skip_tokens"_a, "after"_a.none(), "timeout"_a.none())
      .def("renew", [](Node const& self, Ticket const& ticket) { self->renew(ticket); })
      .def("release", [](Node const& self, Ticket const& ticket) { self->release(ticket); })
      .def("poll", [](Node const& self) { return self->poll(); })
      .def(
          "status", [](Node const& self) { return self->status(); }, Released())
      .def(
          "close", [](Node const& self) { self->close(); }, Released())
      .def("probe",
           [](Node const& self, std::string const& address, nb::handle seconds) {
             auto const timeout = toDuration(seconds);
             ReleasedGil const released;
             return self->probe(address, timeout);
           })
      .def("drain", [](Node const& self, nb::handle seconds) {
        auto const timeout = toDuration(seconds);
        ReleasedGil const released;
        return self->drain(timeout);
      });
}

}  // namespace

void bindTransceiver(nb::module_& module) {
  bindHandle(module);
  bindNode(module);

  module.def("to_seconds", [](nb::handle duration) { return toDuration(duration); });
  module.def(
      "staging_limit",
      [](CacheSpec const& spec, nb::handle where, nb::kwargs const& given) {
        auto const memory = toMemory(where);
        return stagingLimit(spec, memory, toOptions(given)).in(memory);
      },
      "spec"_a, "memory"_a, "options"_a,
      nb::sig("def staging_limit(spec: CacheSpec, memory: object, "
              "**options: typing_extensions.Unpack[kvferry._options.TransceiverOptions]) -> int"),
      "The most bytes of `memory` that a transceiver with these options will ever take for staging.");
}

}  // namespace kvferry::python
