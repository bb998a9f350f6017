#include "kvferry/transceiver.hpp"

#include "arguments.hpp"
#include "kvferry/detail/control.hpp"
#include "kvferry/detail/mutex.hpp"
#include "kvferry/detail/system.hpp"
#include "lifetime.hpp"

// The blocking calls here take short timeouts: kvferry.Transceiver loops over them, which lets Python handle signals.

namespace kvferry::python {
namespace {

using namespace nb::literals;

/// A transceiver whose outcomes outlast close(), while its hold on the cache's memory does not. Needs the GIL.
class ClosableTransceiver {
 public:
  ClosableTransceiver(std::shared_ptr<void> memory, Transceiver transceiver)
      : memory_(leakIfForked(std::make_shared<std::shared_ptr<void>>(std::move(memory)))),
        transceiver_(std::move(transceiver)) {}
  ClosableTransceiver(ClosableTransceiver const&) = delete;
  ~ClosableTransceiver() { close(); }

  bool isOpen() const { return memory_ != nullptr; }
  Transceiver& evenIfClosed() const { return *transceiver_; }

  Transceiver& open() const {
    if (!isOpen()) throw Error(ErrorCode::Closed, "the transceiver is closed");
    return *transceiver_;
  }

  Layout layout() const {
    auto layout = open().layout();
    layout.owner = *memory_;
    return layout;
  }

  void close() {
    // A forked child shares the sockets with its parent, and must leave them alone.
    if (!isOpen() || !transceiver_.isInItsProcess()) return;
    withoutGil(&Transceiver::close, *transceiver_);
    auto const status = withoutGil(&Transceiver::status, *transceiver_);
    // A wedged GPU may still write to the memory.
    bool const wedged =
        status.offers.failed.contains(ErrorCode::DeviceFault) || status.fetches.failed.contains(ErrorCode::DeviceFault);
    if (wedged || !status.transfers.empty()) new std::shared_ptr(memory_);
    memory_.reset();
  }

 private:
  std::shared_ptr<std::shared_ptr<void>> memory_;
  ProcessLocal<Transceiver> transceiver_;
};

struct Handle {
  ProcessLocal<Transfer> transfer;
  Memory memory;
};

/// Tells an event loop which of the transfers that it watches have ended. Its descriptor is readable while any has.
class Notifier {
 public:
  void notify(std::uint64_t key) {
    detail::Lock const lock(mutex_);
    keys_.push_back(key);
    bell_.ring();
  }

  std::vector<std::uint64_t> take() {
    detail::Lock const lock(mutex_);
    bell_.clear();
    return std::exchange(keys_, {});
  }

  int fd() const { return bell_.fd(); }

 private:
  detail::Doorbell bell_;
  detail::Mutex mutex_;
  std::vector<std::uint64_t> keys_ KVFERRY_GUARDED_BY(mutex_);
};

using SharedNotifier = ProcessLocal<std::shared_ptr<Notifier>>;

struct Watch {
  std::shared_ptr<void> held;
};

Watch watch(Handle const& self, SharedNotifier const* notifier, std::uint64_t key) {
  std::function<void()> onEnd;
  if (notifier != nullptr) onEnd = [shared = **notifier, key] { shared->notify(key); };
  return {leakIfForked(self.transfer->watch(std::move(onEnd)))};
}

std::vector<Link> toLinks(nb::handle value) {
  std::vector<Link> links;
  for (auto const& name : nb::cast<std::vector<std::string>>(value)) links.push_back(parseLink(name));
  return links;
}

TransceiverOptions toOptions(nb::dict const& given) {
  return readOptions<TransceiverOptions>(given, [](OptionReader& reader, auto& options) {
    reader.read("listen", options.listen);
    reader.read("advertise", options.advertise);
    reader.read("data_interface", options.dataInterface);
    reader.read("data_ports", options.dataPorts);
    reader.read("path", options.path, [](nb::handle value) { return parsePath(nb::cast<std::string>(value)); });
    reader.read("require_links", options.requireLinks, toLinks);
    reader.read("secrets", options.secrets);
    reader.read("trusted_links", options.trustedLinks, toLinks);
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
    reader.read("compression", options.compression,
                [](nb::handle value) { return parseCompression(nb::cast<std::string>(value)); });
    reader.read("socket_dir", options.socketDir, toFileName);
  });
}

Handle startOffer(ClosableTransceiver const& node, std::string id, Blocks blocks, nb::handle after, nb::handle lease,
                  nb::handle payload, bool streaming, bool hold, std::string tag) {
  auto const memory = node.open().layout().memory;
  OfferOptions options{toAfter(after, memory), toOptionalDuration(lease), toPayload(payload), streaming, hold,
                       std::move(tag)};
  ReleasedGil const released;
  return {ProcessLocal(node.evenIfClosed().offer(std::move(id), std::move(blocks), std::move(options))), memory};
}

Handle startFetch(ClosableTransceiver const& node, Ticket ticket, Blocks blocks, Tokens skipTokens, nb::handle after,
                  nb::handle timeout, std::string tag, bool prefetch) {
  auto const memory = node.open().layout().memory;
  FetchOptions options{skipTokens, toAfter(after, memory), toOptionalDuration(timeout), std::move(tag), prefetch};
  ReleasedGil const released;
  return {ProcessLocal(node.evenIfClosed().fetch(std::move(ticket), std::move(blocks), std::move(options))), memory};
}

Lookup lookUp(ClosableTransceiver const& node, nb::handle tokens, nb::handle ranks, Options const& given) {
  auto const options = readOptions<LookupOptions>(given, [](OptionReader& reader, auto& into) {
    reader.read("salt", into.salt);
    reader.read("input_key", into.inputKey);
    reader.read("cached_tokens", into.cachedTokens);
    reader.read("min_tokens", into.minTokens);
    reader.read("timeout", into.timeout, toDuration);
  });
  auto const ids = toTokens(tokens);
  auto descriptors = toDescriptors(ranks);
  ReleasedGil const released;
  return node.evenIfClosed().lookup(ids, std::move(descriptors), options);
}

void markOfferReady(Handle const& self, nb::handle layers, std::optional<Tokens> tokens, nb::handle after,
                    nb::handle payload, nb::typed<nb::iterable, nb::object> const& blocks) {
  ReadyOptions options{.tokens = tokens, .after = toAfter(after, self.memory)};
  if (!layers.is_none()) options.layers = toLayers(layers);
  if (!payload.is_none()) options.payload = toPayload(payload);
  for (auto const ids : blocks) options.blocks.push_back(toIds(ids, "a list of blocks"));
  withoutGil(&Transfer::markReady, *self.transfer, std::move(options));
}

void bindHandle(nb::module_& module) {
  nb::class_<SharedNotifier>(module, "Notifier")
      .def("__init__", [](SharedNotifier* self) { new (self) SharedNotifier(std::make_shared<Notifier>()); })
      .def_prop_ro("fd", [](SharedNotifier const& self) { return (*self)->fd(); })
      .def("take", [](SharedNotifier const& self) { return (*self)->take(); });
  nb::class_<Watch>(module, "Watch").def("close", [](Watch& self) { self.held.reset(); });
  nb::class_<Handle>(module, "Handle")
      .def("watch", &watch, "notifier"_a.none() = nb::none(), "key"_a = 0)
      .def("release", [](Handle const& self) { self.transfer->release(); })
      .def_prop_ro("kind", [](Handle const& self) { return self.transfer->kind(); })
      .def_prop_ro("ticket", [](Handle const& self) -> Ticket { return self.transfer->ticket(); })
      .def("cancel", [](Handle const& self) { self.transfer->cancel(); })
      .def("mark_ready", &markOfferReady, "layers"_a.none(), "tokens"_a.none(), "after"_a.none(), "payload"_a.none(),
           "blocks"_a)
      .def("wait", [](Handle const& self,
                      nb::handle seconds) { return withoutGil(&Transfer::wait, *self.transfer, toDuration(seconds)); })
      .def("wait_for_layer", [](Handle const& self, std::uint32_t layer, nb::handle seconds) {
        return withoutGil(&Transfer::waitForLayer, *self.transfer, layer, toDuration(seconds));
      });
}

void bindNode(nb::module_& module) {
  nb::class_<Lookup>(module, "Lookup", "The longest prefix of some tokens that all ranks of one node hold.")
      .def_ro("tokens", &Lookup::tokens, "0 for a miss.")
      .def_ro("ticket", &Lookup::ticket, "For a hit. Fetch or release it, as any other.")
      .def_ro("reason", &Lookup::reason, "For a miss.")
      .def_ro("cached_tokens", &Lookup::cachedTokens)
      .def_ro("bytes", &Lookup::bytes, "What this rank's fetch would move.")
      .def_ro("expected", &Lookup::expected,
              "The seconds that would take. None until there has been a fetch from those ranks.");

  nb::class_<ClosableTransceiver>(module, "Node")
      .def("__init__",
           [](ClosableTransceiver* self, Layout layout, Options const& given) {
             auto const options = toOptions(given);
             auto memory = std::exchange(layout.owner, nullptr);
             ReleasedGil const released;
             new (self) ClosableTransceiver(memory, Transceiver(std::move(layout), options));
           })
      .def_prop_ro("is_open", &ClosableTransceiver::isOpen)
      .def_prop_ro("layout", &ClosableTransceiver::layout)
      .def_prop_ro("descriptor", [](ClosableTransceiver const& self) { return self.open().descriptor(); })
      .def_prop_ro("listen_address", [](ClosableTransceiver const& self) { return self.open().listenAddress(); })
      .def_prop_ro("poll_fd", [](ClosableTransceiver const& self) { return self.evenIfClosed().pollFd(); })
      .def("offer", &startOffer, "id"_a, "blocks"_a, "after"_a.none(), "lease"_a.none(), "payload"_a, "streaming"_a,
           "hold"_a, "tag"_a)
      .def("fetch", &startFetch, "ticket"_a, "blocks"_a, "skip_tokens"_a, "after"_a.none(), "timeout"_a.none(), "tag"_a,
           "prefetch"_a)
      .def("lookup", &lookUp)
      .def(
          "serve_prefixes",
          [](ClosableTransceiver const& self, Prefixes const* prefixes) {
            self.open().servePrefixes(prefixes != nullptr ? *prefixes->source : PrefixSource());
          },
          "prefixes"_a.none())
      .def("renew", [](ClosableTransceiver const& self, Ticket const& ticket) { self.open().renew(ticket); })
      .def("release", [](ClosableTransceiver const& self, Ticket const& ticket) { self.open().release(ticket); })
      .def("poll", [](ClosableTransceiver const& self) { return self.evenIfClosed().poll(); })
      .def("status", [](ClosableTransceiver const& self) { return withoutGil(&Transceiver::status, self.open()); })
      .def("check",
           [](ClosableTransceiver const& self) {
             if (auto const fault = self.open().fault()) throw Error(*fault);
           })
      .def("close", &ClosableTransceiver::close)
      .def("probe",
           [](ClosableTransceiver const& self, std::string const& address, nb::handle seconds) {
             return withoutGil(&Transceiver::probe, self.evenIfClosed(), address, toDuration(seconds));
           })
      .def("drain", [](ClosableTransceiver const& self, nb::handle seconds) {
        return withoutGil(&Transceiver::drain, self.evenIfClosed(), toDuration(seconds));
      });
}

}  // namespace

void bindTransceiver(nb::module_& module) {
  bindHandle(module);
  bindNode(module);

  module.def("secrets_from_environment", [] {
    std::vector<nb::bytes> secrets;
    for (auto const& secret : detail::secretsFromEnvironment()) secrets.emplace_back(secret.data(), secret.size());
    return secrets;
  });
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
