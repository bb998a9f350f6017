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
  auto const options = readOptions<ClientOptions>(given, [](OptionReader& reader, auto& into) {
    reader.read("secret", into.secret);
    reader.read("token", into.token);
    reader.read("timeout", into.timeout, toDuration);
    reader.read("ca_file", into.caFile, toFileName);
    reader.read("insecure", into.insecure);
    reader.read("socket_dir", into.socketDir, toFileName);
  });
  new (self) Connection(Client(url, options));
}

SequenceInfo allocate(Connection const& self, nb::handle tokens, Options const& given) {
  auto const options = readOptions<Client::AllocateOptions>(given, readAllocate);
  return withTokens(tokens, [&](auto ids) { return self->allocate(ids, options); });
}

SequenceInfo markReady(Connection const& self, std::string const& id, Options const& given) {
  auto const options = readOptions<Client::ReadyOptions>(given, [](OptionReader& reader, auto& into) {
    reader.read("layers", into.layers, toLayers);
    reader.read("tokens", into.tokens);
    reader.read("payload", into.payload, toPayload);
  });
  return withoutGil([&] { return self->markReady(id, options); });
}

Ticket offer(Connection const& self, std::string const& id, Options const& given) {
  auto const options = readOptions<Client::OfferOptions>(given, [](OptionReader& reader, auto& into) {
    reader.read("transfer", into.transfer);
    reader.read("lease", into.lease, toDuration);
    reader.read("payload", into.payload, toPayload);
    reader.read("streaming", into.streaming);
    reader.read("delete_when_done", into.deleteWhenDone);
    reader.read("hold", into.hold);
  });
  return withoutGil([&] { return self->offer(id, options); });
}

SequenceInfo fetch(Connection const& self, Ticket const& ticket, Options const& given) {
  auto const options = readOptions<Client::FetchOptions>(given, [](OptionReader& reader, auto& into) {
    reader.read("tokens", into.tokens, toTokens);
    reader.read("timeout", into.timeout, toDuration);
    reader.read("prefetch", into.prefetch);
    readAllocate(reader, into.sequence);
  });
  return withoutGil([&] { return self->fetch(ticket, options); });
}

Lookup lookup(Connection const& self, nb::handle tokens, Options const& given) {
  auto const options = readOptions<Client::LookupOptions>(given, [](OptionReader& reader, auto& into) {
    reader.read("ranks", into.ranks, toDescriptors);
    reader.read("salt", into.salt);
    reader.read("input_key", into.inputKey);
    reader.read("only_longer", into.onlyLonger);
    reader.read("timeout", into.timeout, toDuration);
  });
  return withoutGil([&](auto const& ids) { return self->lookup(ids, options); }, toTokens(tokens));
}

SequenceInfo append(Connection const& self, std::string const& id, nb::handle tokens) {
  return withTokens(tokens, [&](auto added) { return self->append(id, added); });
}

SequenceInfo forkSequence(Connection const& self, std::string const& id, nb::handle ttl) {
  return withoutGil(&Client::fork, *self, id, toOptionalDuration(ttl));
}

SequenceInfo put(Connection const& self, std::string const& id, nb::handle data, Tokens startToken) {
  nb::ndarray<nb::ro, nb::c_contig, nb::device::cpu> array;
  if (!nb::try_cast(data, array, false)) {
    throw Error(ErrorCode::InvalidArgument, "the data must be bytes, or a contiguous array in host memory");
  }
  return withoutGil(&Client::put, *self, id, std::span(static_cast<std::byte const*>(array.data()), array.nbytes()),
                    startToken);
}

nb::bytes get(Connection const& self, std::string const& id, Tokens startToken) {
  auto const bytes = withoutGil(&Client::get, *self, id, startToken);
  return nb::bytes(bytes.data(), bytes.size());
}

SequenceInfo wait(Connection const& self, std::string const& id, nb::handle seconds, bool forOffer) {
  return withoutGil(forOffer ? &Client::waitForOffer : &Client::wait, *self, id, toDuration(seconds));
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
