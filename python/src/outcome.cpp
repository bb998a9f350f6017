#include <nanobind/operators.h>
#include <nanobind/stl/map.h>

#include "arguments.hpp"
#include "kvferry/detail/fail.hpp"
#include "kvferry/ticket.hpp"

namespace kvferry::python {
namespace {

using namespace nb::literals;

void bindTickets(nb::module_& module) {
  module.def("new_transfer_id", &newTransferId, "A transfer id that cannot be guessed.");

  nb::class_<Descriptor>(module, "Descriptor", "How to reach one rank. str() gives the text that parse() reads.")
      .def(
          "__init__",
          [](Descriptor* self, std::string address, nb::handle topology, Rank rank, std::uint64_t incarnation) {
            new (self) Descriptor{std::move(address), toTopology(topology), rank, incarnation};
          },
          "address"_a, nb::kw_only(), "topology"_a = nb::none(), "rank"_a = 0, "incarnation"_a = 0)
      .def_static("parse", &Descriptor::parse, "text"_a)
      .def_ro("address", &Descriptor::address)
      .def_ro("topology", &Descriptor::topology)
      .def_ro("rank", &Descriptor::rank)
      .def_ro("incarnation", &Descriptor::incarnation)
      .def("__str__", &Descriptor::toString)
      .def("__hash__", [](Descriptor const& self) { return std::hash<std::string>()(self.address); })
      // NOLINTNEXTLINE(misc-redundant-expression): nanobind's spelling of operator==
      .def(nb::self == nb::self, nb::sig("def __eq__(self, other: object, /) -> bool"));

  nb::class_<Ticket>(module, "Ticket", "All that a receiver needs. str() gives the text that parse() reads.")
      .def(nb::init<std::string, Tokens, std::vector<Descriptor>>(), "id"_a, "tokens"_a, "ranks"_a)
      .def_static("parse", &Ticket::parse, "text"_a)
      .def_static(
          "merge", [](std::vector<Ticket> const& tickets) { return Ticket::merge(tickets); }, "tickets"_a,
          "One ticket from those of a request's ranks.")
      .def_ro("id", &Ticket::id)
      .def_ro("tokens", &Ticket::tokens)
      .def_ro("ranks", &Ticket::ranks)
      .def("__str__", &Ticket::toString)
      .def("__hash__", [](Ticket const& self) { return std::hash<std::string>()(self.id); })
      // NOLINTNEXTLINE(misc-redundant-expression): nanobind's spelling of operator==
      .def(nb::self == nb::self, nb::sig("def __eq__(self, other: object, /) -> bool"));
}

std::string describeOutcome(Outcome const& outcome) {
  auto const result = outcome.error ? detail::printable(outcome.error->what())
                                    : fmt::format("{} over {} ({})", formatBytes(outcome.bytes),
                                                  toString(outcome.route.path), toString(outcome.route.link));
  return fmt::format("<Outcome of {} {}: {}>", toString(outcome.kind), outcome.id, result);
}

void bindResults(nb::module_& module) {
  nb::class_<Route>(module, "Route", "The path and link to a peer, and why nothing faster was used.")
      .def_ro("path", &Route::path)
      .def_ro("link", &Route::link)
      .def_ro("reason", &Route::reason)
      .def_ro("encrypted", &Route::encrypted);

  nb::class_<Outcome>(module, "Outcome", "How a transfer ended on this rank. Times are in seconds.")
      .def_ro("id", &Outcome::id)
      .def_ro("kind", &Outcome::kind)
      .def_prop_ro("ok", &Outcome::ok)
      .def_prop_ro(
          "error", [](Outcome const& self) { return self.error ? toException(*self.error) : nb::object(nb::none()); },
          nb::sig("def error(self, /) -> kvferry.errors.Error | None"))
      .def(
          "check",
          [](Outcome const& self) {
            if (self.error) throw Error(*self.error);
            return self;
          },
          "Raises the error if there is one, and otherwise returns the outcome.")
      .def_ro("route", &Outcome::route)
      .def_ro("bytes", &Outcome::bytes)
      .def_ro("wire_bytes", &Outcome::wireBytes)
      .def_ro("skipped_bytes", &Outcome::skippedBytes)
      .def_ro("tag", &Outcome::tag)
      .def_ro("vouched", &Outcome::vouched)
      .def_prop_ro(
          "payload", [](Outcome const& self) { return nb::bytes(self.payload.data(), self.payload.size()); },
          nb::sig("def payload(self, /) -> kvferry._options.Payload"))
      .def_ro("waiting", &Outcome::waiting)
      .def_ro("elapsed", &Outcome::elapsed)
      .def("__repr__", &describeOutcome);
}

void bindStatus(nb::module_& module) {
  nb::class_<TransferCounters>(module, "TransferCounters")
      .def_ro("succeeded", &TransferCounters::succeeded)
      .def_ro("failed", &TransferCounters::failed)
      .def_ro("bytes", &TransferCounters::bytes)
      .def_ro("wire_bytes", &TransferCounters::wireBytes)
      .def_ro("skipped_bytes", &TransferCounters::skippedBytes)
      .def_ro("waiting", &TransferCounters::waiting)
      .def_ro("moving", &TransferCounters::moving);

  nb::class_<LookupCounters>(module, "LookupCounters")
      .def_ro("hits", &LookupCounters::hits)
      .def_ro("misses", &LookupCounters::misses)
      .def_ro("tokens", &LookupCounters::tokens);

  nb::class_<StagingStatus>(module, "StagingStatus")
      .def_ro("allocated_bytes", &StagingStatus::allocatedBytes)
      .def_ro("limit_bytes", &StagingStatus::limitBytes)
      .def_ro("used_bytes", &StagingStatus::usedBytes)
      .def_ro("fallback_bytes", &StagingStatus::fallbackBytes)
      .def_ro("chunk_bytes", &StagingStatus::chunkBytes)
      .def_ro("lanes", &StagingStatus::lanes)
      .def_ro("allocations", &StagingStatus::allocations)
      .def_ro("registrations", &StagingStatus::registrations)
      .def_ro("fallback_uses", &StagingStatus::fallbackUses);

  nb::class_<PeerStatus>(module, "PeerStatus")
      .def_ro("address", &PeerStatus::address)
      .def_ro("rank", &PeerStatus::rank)
      .def_ro("kind", &PeerStatus::kind)
      .def_ro("route", &PeerStatus::route);

  nb::class_<TransferStatus>(module, "TransferStatus")
      .def_ro("id", &TransferStatus::id)
      .def_ro("kind", &TransferStatus::kind)
      .def_ro("phase", &TransferStatus::phase)
      .def_ro("peers", &TransferStatus::peers)
      .def_ro("blocks", &TransferStatus::blocks)
      .def_ro("tag", &TransferStatus::tag)
      .def_ro("age", &TransferStatus::age);

  nb::class_<Status>(module, "Status", "A transceiver's counters, peers and unfinished transfers.")
      .def_ro("offers", &Status::offers)
      .def_ro("fetches", &Status::fetches)
      .def_ro("stage_time", &Status::stageTime)
      .def_ro("staging", &Status::staging)
      .def_ro("peers", &Status::peers)
      .def_ro("transfers", &Status::transfers)
      .def_ro("lookups_asked", &Status::lookupsAsked)
      .def_ro("lookups_served", &Status::lookupsServed);
}

}  // namespace

void bindOutcome(nb::module_& module) {
  bindTickets(module);
  bindResults(module);
  bindStatus(module);
}

}  // namespace kvferry::python
