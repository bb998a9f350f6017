#include "kvferry/client.hpp"

#include <nanobind/ndarray.h>

#include "arguments.hpp"
#include "lifetime.hpp"

// These calls block until the server answers. kvferry.client makes them on other threads, so that Ctrl-C works.

namespace kvferry::python {
namespace {

using Connection = ProcessLocal<Client>;
using Released = nb::call_guard<ReleasedGil>;

void readAllocate(OptionReader& reader, Client::AllocateOptions& options) {
  reader.read("salt", options.salt);
  reader.read("cross_tokens", options.crossTokens);
  reader.read("input_key", options.inputKey);
  reader.read("ttl", options.ttl, toDuration);
}

void connect(Connection* self, std::string_view url, Options const& given) {
  ClientOptions options;
  OptionReader reader(given);
  reader.read("secret", options.secret);
  reader.read("token", options.token);
  reader.read("timeout", options.timeout, toDuration);
  reader.read("ca_file", options.caFile, toFileName);
  reader.read("insecure", options.insecure);
  reader.read("socket_dir", options.socketDir, toFileName);
  reader.finish();
  new (self) Connection(Client(url, options));
}

SequenceInfo allocate(Connection const& self, nb::handle tokens, Options const& given) {
  Client::AllocateOptions options;
  OptionReader reader(given);
  readAllocate(reader, options);
  reader.finish();
  return withTokens(tokens, [&](auto ids) { return self->allocate(ids, options); });
}

SequenceInfo markReady(Connection const& self, std::string const& id, Options const& given) {
  Client::ReadyOptions options;
  OptionReader reader(given);
  reader.read("layers", options.layers, toLayers);
  reader.read("tokens", options.tokens);
  reader.read("payload", options.payload, toPayload);
  reader.finish();
  ReleasedGil const released;
  return self->markReady(id, options);
}

Ticket offer(Connection const& self, std::string const& id, Options const& given) {
  Client::OfferOptions options;
  OptionReader reader(given);
  reader.read("transfer", options.transfer);
  reader.read("lease", options.lease, toDuration);
  reader.read("payload", options.payload, toPayload);
  reader.read("streaming", options.streaming);
  reader.read("delete_when_done", options.deleteWhenDone);
  reader.read("hold", options.hold);
  reader.finish();
  ReleasedGil const released;
  return self->offer(id, options);
}

SequenceInfo fetch(Connection const& self, Ticket const& ticket, Options const& given) {
  Client::FetchOptions options;
  OptionReader reader(given);
  reader.read("tokens", options.tokens, toTokens);
  reader.read("timeout", options.timeout, toDuration);
  reader.read("prefetch", options.prefetch);
  readAllocate(reader, options.sequence);
  reader.finish();
  ReleasedGil const released;
  return self->fetch(ticket, options);
}

Lookup lookup(Connection const& self, nb::handle tokens, Options const& given) {
  Client::LookupOptions options;
  OptionReader reader(given);
  reader.read("ranks", options.ranks, toDescriptors);
  reader.read("salt", options.salt);
  reader.read("input_key", options.inputKey);
  reader.read("only_longer", options.onlyLonger);
  reader.read("timeout", options.timeout, toDuration);
  reader.finish();
  auto const ids = toTokens(tokens);
  ReleasedGil const released;
  return self->lookup(ids, options);
}

SequenceInfo append(Connection const& self, std::string const& id, nb::handle tokens) {
  return withTokens(tokens, [&](auto added) { return self->append(id, added); });
}

SequenceInfo forkSequence(Connection const& self, std::string const& id, nb::handle ttl) {
  auto const lifetime = ttl.is_none() ? std::nullopt : std::optional(toDuration(ttl));
  ReleasedGil const released;
  return self->fork(id, lifetime);
}

SequenceInfo put(Connection const& self, std::string const& id, nb::handle data, Tokens startToken) {
  nb::ndarray<nb::ro, nb::c_contig, nb::device::cpu> array;
  if (!nb::try_cast(data, array, false)) {
    throw Error(ErrorCode::InvalidArgument, "the data must be bytes, or a contiguous array in host memory");
  }
  ReleasedGil const released;
  return self->put(id, {static_cast<std::byte const*>(array.data()), array.nbytes()}, startToken);
}

nb::bytes get(Connection const& self, std::string const& id, Tokens startToken) {
  auto const bytes = [&] {
    ReleasedGil const released;
    return self->get(id, startToken);
  }();
  return nb::bytes(bytes.data(), bytes.size());
}

SequenceInfo wait(Connection const& self, std::string const& id, nb::handle seconds, bool forOffer) {
  auto const timeout = toDuration(seconds);
  ReleasedGil const released;
  return forOffer ? self->waitForOffer(id, timeout) : self->wait(id, timeout);
}

}  // namespace

void bindClient(nb::module_& module) {
  nb::class_<SequenceInfo>(module, "SequenceInfo", "A server's sequence, as it was when the server answered.")
      .def_ro("id", &SequenceInfo::id)
      .def_ro("state", &SequenceInfo::state, "'allocated', 'receiving', 'ready' or 'failed'.")
      .def_ro("tokens", &SequenceInfo::tokens)
      .def_ro("cached_tokens", &SequenceInfo::cachedTokens)
      .def_ro("tables", &SequenceInfo::tables)
      .def_ro("kv_bytes", &SequenceInfo::kvBytes)
      .def_ro("fetch", &SequenceInfo::fetch)
      .def_ro("offer", &SequenceInfo::offer);

  nb::class_<Connection>(module, "Connection")
      .def("__init__", &connect)
      .def("allocate", &allocate)
      .def("append", &append)
      .def(
          "truncate",
          [](Connection const& self, std::string const& id, Tokens tokens) { return self->truncate(id, tokens); },
          Released())
      .def("fork", &forkSequence, nb::arg("id"), nb::arg("ttl").none())
      .def("lookup", &lookup)
      .def("put", &put)
      .def("get", &get)
      .def("mark_ready", &markReady)
      .def("offer", &offer)
      .def("fetch", &fetch)
      .def("wait", &wait)
      .def("attached", [](Connection const& self) { return self->attached(); })
      .def(
          "attach", [](Connection const& self) { return self->attach(); }, Released())
      .def(
          "detach", [](Connection const& self) { self->detach(); }, Released())
      .def(
          "remove", [](Connection const& self, std::string const& id) { self->remove(id); }, Released())
      .def(
          "renew", [](Connection const& self, Ticket const& ticket) { self->renew(ticket); }, Released())
      .def(
          "release", [](Connection const& self, Ticket const& ticket) { self->release(ticket); }, Released())
      .def(
          "descriptor", [](Connection const& self) { return self->descriptor(); }, Released())
      .def("status", [](Connection const& self) { return self->request("GET", "/v1/status"); }, Released());
}

}  // namespace kvferry::python
