#include "transceiver/faults/soak_cluster.hpp"

#include <fmt/core.h>

#include <iostream>
#include <set>

#include "support/expect.hpp"

namespace kvferry::test {
namespace {

constexpr Duration kSoakPeerTimeout = 1s;
constexpr Duration kLongestDeadline = 2s;
constexpr Duration kLongestStall = 3 * kSoakPeerTimeout;

/// glibc counts what its threads' caches hold as in use, and they fill slowly, to about 230 KiB each.
constexpr char const* kNoThreadCache = "GLIBC_TUNABLES=glibc.malloc.tcache_count=0";

/// In the order of SoakCluster::Shape.
constexpr std::array kShapeNames{"whole offer", "streaming offer",           "growing offer",
                                 "held offer",  "held offer, fetched again", "prefix from a look-up"};
constexpr char const* kByTheBoard = "by the board alone";

char const* nameOf(SoakCluster::Shape shape) { return kShapeNames.at(static_cast<std::size_t>(shape)); }

/// A checksum needs the sender.
bool readsBoard(Setup const& setup) { return setup.path == Path::Direct && !setup.checksum; }

}  // namespace

SoakCluster::Member::Member(TransferKind role, std::string const& route, bool mortal, Setup const& setup)
    : role(role),
      route(route),
      name(fmt::format("{} ({})", role == TransferKind::Offer ? "context" : "generation", route)),
      mortal(mortal),
      setup(setup),
      peer(setup, {kNoThreadCache}) {}

SoakCluster::SoakCluster(std::uint64_t seed) : random_(seed) {
  using enum TransferKind;
  Text const folder = socketDir_.path();
  for (bool const mortal : {false, true, true}) {
    add(Offer, "auto", mortal, {.trustsTcp = true, .prefixLease = kLongestDeadline});
  }
  for (bool const mortal : {false, true}) {
    add(Offer, "socket folder", mortal, {.socketDir = folder, .prefixLease = kLongestDeadline});
    add(Fetch, "socket folder", mortal, {.path = Path::Direct, .checksum = mortal, .socketDir = folder});
    auto const compression = mortal ? Compression::Auto : Compression::On;
    for (auto const path : {Path::Direct, Path::Tcp, Path::Ucx, Path::UcxTcp}) {
      add(Fetch, std::string(toString(path)), mortal, {.path = path, .checksum = mortal, .compression = compression});
    }
  }
  // Only these chunks can go straight between the blocks and a socket.
  add(Fetch, "plain tcp", true, {.path = Path::Tcp, .trustsTcp = true, .compression = Compression::Off});

  for (auto* context : contexts_) {
    for (auto* generation : generations_) {
      if (context->setup.socketDir.str() != generation->setup.socketDir.str()) continue;
      context->partners.push_back(generation);
      generation->partners.push_back(context);
    }
  }
}

void SoakCluster::add(TransferKind role, std::string const& route, bool mortal, Setup setup) {
  setup.blocks = 512;
  setup.secret = secret_;
  setup.peerTimeout = kSoakPeerTimeout;
  setup.chunkBytes = 64_KiB;
  // A slot becomes resident when it is first used, which for the last of many may take hours.
  setup.stagingBytes = setup.fallbackBytes = 512_KiB;
  setup.compressible = true;
  (role == TransferKind::Offer ? contexts_ : generations_)
      .push_back(&members_.emplace_back(role, route, mortal, setup));
}

Duration SoakCluster::someLimit() { return oneIn(10) ? upTo(kLongestDeadline) : kLongestDeadline; }

std::string SoakCluster::someDescriptor(Member& context) {
  return !context.formerSelf.empty() && oneIn(50) ? context.formerSelf : context.peer.descriptor();
}

bool SoakCluster::hasSeen(Member const& generation, std::string_view what) const {
  return counts_.contains(fmt::format("{}: {}", generation.route, what));
}

bool SoakCluster::mayShowMore(Member const& generation, Shape shape) const {
  return !hasSeen(generation, nameOf(shape)) ||
         (shape == Shape::Held && !hasSeen(generation, nameOf(Shape::HeldAgain))) ||
         (shape == Shape::Whole && readsBoard(generation.setup) && !hasSeen(generation, kByTheBoard));
}

void SoakCluster::step() {
  using enum Shape;
  constexpr std::array kShapes{Whole, Whole, Streamed, Growing, Held, Prefix};
  // What has not been seen to work comes first, which keeps a short run short.
  Member* chosen = nullptr;
  Shape shape{};
  for (int roll = 0; roll == 0 || (roll < 20 && !mayShowMore(*chosen, shape)); ++roll) {
    chosen = &pick(generations_);
    shape = kShapes[below(kShapes.size())];
  }
  auto& generation = *chosen;
  auto& context = pick(generation.partners);
  shape == Prefix ? startLookup(context, generation) : startRequest(context, generation, shape);

  // The first of these lands while the request is moving.
  if (oneIn(50)) injectFault(oneIn(2) ? context : generation);
  if (oneIn(25)) injectFault(members_[below(members_.size())]);
}

void SoakCluster::begin(Member& member, Member& context, Begin const& request, Shape shape) {
  if (member.wakes || !member.peer.ask(request)) return;
  member.transfers[request.id.str()] = {
      .context = &context, .begin = request, .shape = shape, .duringStall = context.wakes ? context.stalls : 0};
}

void SoakCluster::startRequest(Member& context, Member& generation, Shape shape) {
  Begin const offer{.id = newTransferId(),
                    .tokens = someTokens(),
                    .limit = someLimit(),
                    .streaming = shape == Shape::Streamed || shape == Shape::Growing,
                    .growing = shape == Shape::Growing,
                    .hold = shape == Shape::Held};
  Begin const fetch{.kind = TransferKind::Fetch,
                    .id = offer.id,
                    .context = someDescriptor(context),
                    .tokens = offer.tokens,
                    .limit = someLimit()};

  bool const fetchFirst = oneIn(2);
  if (fetchFirst) begin(generation, context, fetch, shape);
  if (!oneIn(100)) begin(context, context, offer, shape);
  // With its sender stopped, a fetch can succeed only by the board.
  if (readsBoard(generation.setup) && !offer.streaming && !fetchFirst && oneIn(2)) stall(context, 200ms);
  if (!fetchFirst && !oneIn(50)) begin(generation, context, fetch, shape);
  if (offer.streaming && !context.wakes) compute(context, offer);

  auto& victim = oneIn(2) ? context : generation;
  if (oneIn(10) && !victim.wakes) victim.peer.ask(Cancel{offer.id});
}

void SoakCluster::compute(Member& context, Begin const& offer) {
  if (!offer.growing) {
    for (std::uint32_t layer = 0; layer < 4; ++layer) context.peer.ask(MarkLayers{offer.id, {layer, layer + 1}});
    return;
  }
  for (Tokens ready = 0; ready < offer.tokens;) {
    ready = std::min<Tokens>(offer.tokens, ready + 1 + below(offer.tokens / 2 + 1));
    context.peer.ask(MarkTokens{offer.id, ready});
  }
}

void SoakCluster::startLookup(Member& context, Member& generation) {
  auto const prompt = static_cast<TokenId>(below(1U << 30U));
  if (generation.wakes || generation.lookups.contains(prompt)) return;
  Begin const fetch{.kind = TransferKind::Fetch,
                    .context = someDescriptor(context),
                    .tokens = someTokens(),
                    .limit = someLimit(),
                    .prompt = prompt};
  generation.peer.ask(LookUp{prompt, fetch.tokens, fetch.context, someLimit()});
  generation.lookups[prompt] = {.context = &context, .begin = fetch};
}

void SoakCluster::injectFault(Member& member) {
  if (!member.mortal || !oneIn(3)) return stall(member, upTo(kLongestStall));
  member.formerSelf = member.peer.descriptor();
  member.peer.restart();
  member.transfers.clear();
  member.lookups.clear();
  member.wakes.reset();
  ++counts_["kills"];
}

void SoakCluster::stall(Member& member, Duration duration) {
  if (member.wakes) return;
  member.peer.suspend();
  member.wakes = Clock::now() + duration;
  ++member.stalls;
  ++counts_["stalls"];
}

void SoakCluster::visitAll() {
  // A fetch from a stalled sender is seen before that is woken.
  for (auto* generation : generations_) visit(*generation);
  for (auto* context : contexts_) visit(*context);
}

void SoakCluster::visit(Member& member) {
  auto const now = Clock::now();
  if (member.wakes && *member.wakes > now) return;
  if (std::exchange(member.wakes, std::nullopt)) {
    member.peer.resume();
    member.woke = now;
  }
  while (!member.lookups.empty()) {
    auto const found = member.peer.ask(TakeFound{});
    if (!found) break;
    onFound(member, *found);
  }
  while (!member.transfers.empty()) {
    auto const ending = member.peer.ask(Await{});
    if (!ending) break;
    onEnded(member, *ending);
  }
  auto const hangs = [&](Pending const& each) { return now > std::max(each.began, member.woke) + kWatchdog; };
  for (auto const& [id, transfer] : member.transfers) {
    ASSERT_FALSE(hangs(transfer)) << member.name << " hangs in " << member.peer.ask(AskPhase{id}).str();
  }
  for (auto const& [prompt, lookup] : member.lookups)
    ASSERT_FALSE(hangs(lookup)) << member.name << " hangs in a look-up";
}

void SoakCluster::onFound(Member& generation, Found const& found) {
  auto const entry = generation.lookups.extract(found.prompt);
  ASSERT_TRUE(entry) << "a look-up ended twice";
  auto fetch = entry.mapped().begin;
  ++counts_[found.tokens == 0 ? "look-up missed" : "look-up hit"];
  if (found.tokens == 0) return;
  EXPECT_EQ(found.tokens, std::min(fetch.tokens, cachedTokensOf(found.prompt))) << generation.name;
  fetch.id = found.id;
  fetch.tokens = found.tokens;
  if (oneIn(20)) return;  // It is left to its lease.
  if (oneIn(20)) {
    generation.peer.ask(Release{fetch.id, fetch.context});
  } else {
    begin(generation, *entry.mapped().context, fetch, Shape::Prefix);
  }
}

void SoakCluster::onEnded(Member& member, Ending const& ending) {
  using enum ErrorCode;
  auto const entry = member.transfers.extract(ending.id.str());
  ASSERT_TRUE(entry) << "a transfer ended twice";
  auto const& transfer = entry.mapped();
  ++counts_[fmt::format("{} {}", toString(member.role), ending.error ? toString(*ending.error) : "succeeded")];
  if (ending.error) {
    EXPECT_TRUE(failedWith(ending, {Cancelled, LeaseExpired, Timeout, PeerLost, Unreachable, StaleTicket}))
        << member.name;
  } else if (member.role == TransferKind::Offer) {
    EXPECT_TRUE(!transfer.begin.hold || transfer.released) << "a held offer ended before its release";
  } else {
    onFetched(member, transfer, ending);
    if (transfer.shape == Shape::Held || transfer.shape == Shape::HeldAgain) followHeldFetch(member, transfer);
  }
}

void SoakCluster::onFetched(Member& generation, Pending const& fetch, Ending const& ending) {
  auto const& setup = generation.setup;
  auto const saw = [&](std::string_view what) { ++counts_[fmt::format("{}: {}", generation.route, what)]; };
  EXPECT_EQ(ending.path, setup.path) << generation.name;
  EXPECT_TRUE(ending.link != Link::Tcp || ending.encrypted != setup.trustsTcp) << generation.name;
  EXPECT_EQ(ending.vouched, fetch.shape == Shape::Prefix) << generation.name;
  verified_ += ending.bytes;
  saw(nameOf(fetch.shape));
  if (ending.encrypted) saw("encrypted");
  if (ending.wireBytes < ending.bytes / 10 * 8) saw("compressed by a fifth");
  if (fetch.context->wakes && fetch.duringStall == fetch.context->stalls) saw(kByTheBoard);
}

/// Any generation process fetches the offer again, and then releases it.
void SoakCluster::followHeldFetch(Member& generation, Pending const& fetch) {
  auto& context = *fetch.context;
  if (fetch.shape == Shape::Held && !settling_)
    return begin(pick(context.partners), context, fetch.begin, Shape::HeldAgain);
  generation.peer.ask(Release{fetch.begin.id, fetch.begin.context});
  auto const offer = context.transfers.find(fetch.begin.id.str());
  if (offer != context.transfers.end()) offer->second.released = true;
}

void SoakCluster::settle() {
  settling_ = true;
  for (auto& member : members_) {
    if (member.wakes) member.wakes = Clock::now();
    visit(member);
    member.peer.ask(CancelAll{});
  }
  until("all transfers and look-ups have ended", [&] {
    visitAll();
    return std::ranges::all_of(members_,
                               [](Member const& member) { return member.transfers.empty() && member.lookups.empty(); });
  });
  settling_ = false;

  // A peer that has just woken may have yet to learn that it was given up.
  for (auto* context : contexts_) {
    for (auto* generation : context->partners) {
      until(context->name + " reaches " + generation->name, [&] { return reaches(*context, *generation); });
    }
  }
  for (auto& member : members_) EXPECT_TRUE(member.peer.isClean()) << member.name;
}

bool SoakCluster::reaches(Member& context, Member& generation) {
  auto const id = newTransferId();
  Begin const request{.limit = kWatchdog / 4};
  // Prefixes that nobody fetched may still fill the pool.
  if (!context.peer.ask(Begin{.id = id, .limit = request.limit})) return false;
  generation.peer.fetch(id, context.peer, request);
  bool const fetched = !generation.peer.await(id).error;
  if (!fetched) context.peer.ask(Cancel{id});
  return !context.peer.await(id).error && fetched;
}

void SoakCluster::disconnectAll() {
  auto const areAlone = [](std::vector<Member*> const& members) {
    return std::ranges::all_of(members, [](Member* member) { return member->peer.vitals().peers == 0; });
  };
  until("no peers are connected", [&] {
    for (auto* generation : generations_) generation->peer.suspend();
    until("the context processes have given up their peers", [&] { return areAlone(contexts_); });
    for (auto* generation : generations_) generation->peer.resume();
    // One that still had a release to send has dialled again.
    return eventually([&] { return areAlone(generations_); }, 2s) && areAlone(contexts_);
  });
}

bool SoakCluster::needsSocketFolder() {
  return std::ranges::none_of(generations_, [](Member* generation) {
    return !generation->setup.socketDir.str().empty() &&
           generation->peer.ask(CanSee{generation->partners.front()->peer.pid()});
  });
}

std::vector<std::string> SoakCluster::unseen() const {
  std::set<std::string> wanted{"kills", "stalls", "look-up missed", "fetch cancelled", "offer cancelled"};
  for (auto const* generation : generations_) {
    auto const& setup = generation->setup;
    auto const want = [&](std::string_view what) { wanted.insert(fmt::format("{}: {}", generation->route, what)); };
    for (auto const* shape : kShapeNames) want(shape);
    if (setup.path == Path::Direct) {
      want(kByTheBoard);
    } else if (setup.compression == Compression::On) {
      want("compressed by a fifth");
      if (setup.path != Path::Ucx) want("encrypted");
    }
  }
  std::erase_if(wanted, [&](std::string const& what) { return counts_.contains(what); });
  return {wanted.begin(), wanted.end()};
}

void SoakCluster::report() const {
  for (auto const& [what, count] : counts_) std::cout << fmt::format("{:>9}  {}\n", count, what);
  std::cout << "verified: " << formatBytes(verified_) << std::endl;
}

}  // namespace kvferry::test
