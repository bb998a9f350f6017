#include "transport/channel/rig.hpp"

#include <fmt/core.h>
#include <poll.h>
#include <regex.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <filesystem>

namespace kvferry::test {
namespace {

using detail::Channel;
using Kind = Message::Kind;

constexpr auto kPatience = std::chrono::seconds(60);

Error errorIn(Message const& message) { return Error(static_cast<ErrorCode>(message.fields.code), message.text); }

}  // namespace

Peer::Peer(NodeOptions const& options) {
  SocketPair pair(SOCK_SEQPACKET);
  socket_ = std::move(pair.ours);
  if (options.inThisProcess) {
    thread_ = std::jthread([owned = std::move(pair.theirs), words = options.words] { runNode(owned.get(), words); });
    return;
  }
  output_ = detail::FileDescriptor(memfd_create("stdout", MFD_CLOEXEC));
  // NCCL writes to stdout whenever NCCL_DEBUG is set.
  bool const nccl = std::ranges::count(options.words, "nccl") > 0;
  child_.emplace(
      Child::Options{.command = Words{std::filesystem::read_symlink("/proc/self/exe"), "--node"} + options.words,
                     .variables = options.environment,
                     .input = pair.theirs.get(),
                     .output = nccl ? STDERR_FILENO : output_.get()});
}

Peer::~Peer() {
  if (!child_) {
    hangUp();
    return;
  }
  if (stopped_) resume();
  hangUp();
  EXPECT_EQ(child_->wait(std::chrono::seconds(30)), 0) << "a node's exit code";
  EXPECT_EQ(lseek(output_.get(), 0, SEEK_END), 0) << "a node wrote to stdout";
}

void Peer::stop() {
  child_.value().suspend();
  stopped_ = true;
}

void Peer::resume() {
  // LeakSanitizer stops the threads of a process that exits, and waits for ever if a SIGCONT cancels that. So only a
  // node that is known to be stopped gets one.
  ASSERT_TRUE(std::exchange(stopped_, false));
  child_.value().signal(SIGCONT);
}

void Peer::kill() {
  child_.value().kill();
  child_.reset();
  hangUp();
}

void ChannelEnd::operate(Kind kind, std::uint64_t tag, Bytes bytes) const {
  auto const lane = static_cast<unsigned>(tag % lanes);
  Message{{.kind = kind, .channel = channel, .lane = lane, .tag = tag, .bytes = bytes}}.writeTo(peer->socket());
}

void ChannelEnd::signal(std::string bytes) const {
  Message{{.kind = Kind::Signal, .channel = channel}, std::move(bytes)}.writeTo(peer->socket());
}

void ChannelEnd::close() const { operate(Kind::Close, 0, 0); }

void ChannelEnd::destroy() const { operate(Kind::Destroy, 0, 0); }

Peer& Rig::start(NodeOptions const& options) {
  Peer& peer = peers_.emplace_back(options);
  until([&] { return peer.answer.has_value(); });
  if (!peer.answer->fields.flag) throw std::runtime_error(peer.answer->text);
  peer.port = peer.answer->fields.tag;
  return peer;
}

Ends Rig::open(Peer& from, Peer& to, unsigned sendingLanes, unsigned receivingLanes) {
  auto const channel = static_cast<unsigned>(ends_.size());
  auto const openEnd = [&](Peer& peer, Channel::End end, unsigned lanes) -> ChannelEnd& {
    Message{{.kind = Kind::Open, .channel = channel, .lane = lanes, .tag = from.port, .code = static_cast<int>(end)}}
        .writeTo(peer.socket());
    return ends_.emplace_back(ChannelEnd{.peer = &peer, .channel = channel, .lanes = lanes});
  };
  Ends const ends{openEnd(from, Channel::End::Sending, sendingLanes),
                  openEnd(to, Channel::End::Receiving, receivingLanes)};
  ends.sender.other = &ends.receiver;
  ends.receiver.other = &ends.sender;
  return ends;
}

Ends Rig::connect(Peer& from, Peer& to, unsigned lanes) {
  Ends const ends = open(from, to, lanes, lanes);
  until([&] { return (ends.sender.ready && ends.receiver.ready) || ends.sender.failure || ends.receiver.failure; });
  if (ends.sender.failure) throw *ends.sender.failure;
  if (ends.receiver.failure) throw *ends.receiver.failure;
  return ends;
}

void Rig::until(std::function<bool()> const& condition) {
  auto const deadline = Clock::now() + kPatience;
  while (!condition()) {
    if (Clock::now() > deadline) throw std::runtime_error("what the test waited for did not happen");
    std::vector<pollfd> watched;
    for (auto const& peer : peers_) watched.push_back({peer.socket(), POLLIN, 0});
    poll(watched.data(), watched.size(), 10);
    auto state = watched.begin();
    for (auto& peer : peers_) {
      if (state++->revents == 0) continue;
      auto const message = Message::readFrom(peer.socket());
      if (!message) throw std::runtime_error("a node died");
      record(peer, *message);
    }
  }
}

void Rig::record(Peer& peer, Message const& message) {
  auto const& fields = message.fields;
  if (fields.kind == Kind::Answer) {
    EXPECT_TRUE(message.text.empty()) << message.text;
    peer.answer = message;
    return;
  }
  ChannelEnd& end = *std::ranges::find_if(ends_, [&](ChannelEnd const& candidate) {
    return candidate.peer == &peer && candidate.channel == fields.channel;
  });
  if (fields.kind == Kind::Signal) {
    if (auto bytes = end.tamper ? end.tamper(message.text) : message.text) end.other->signal(*std::move(bytes));
  } else if (fields.kind == Kind::Ready) {
    EXPECT_FALSE(end.ready || end.failure) << "ready came twice, or after a failure";
    end.ready = {static_cast<Link>(fields.code), fields.flag, message.text};
  } else if (fields.kind == Kind::Failed) {
    EXPECT_FALSE(end.failure) << "a channel failed twice";
    end.failure = errorIn(message);
  } else {
    Done const done{fields.bytes, fields.code < 0 ? std::nullopt : std::optional(errorIn(message)), fields.flag};
    EXPECT_TRUE(end.done.emplace(fields.tag, done).second) << "tag " << fields.tag << " completed twice";
    EXPECT_TRUE(done.error || done.intact) << "tag " << fields.tag << " succeeded with wrong bytes";
  }
}

Message Rig::ask(Peer& peer, Kind kind) {
  peer.answer.reset();
  Message{{.kind = kind}}.writeTo(peer.socket());
  until([&] { return peer.answer.has_value(); });
  return *peer.answer;
}

Done const& Rig::await(ChannelEnd const& end, std::uint64_t tag) {
  until([&] { return end.done.contains(tag); });
  return end.done.at(tag);
}

Error const& Rig::awaitFailure(ChannelEnd const& end) {
  until([&] { return end.failure.has_value(); });
  return *end.failure;
}

testing::AssertionResult Rig::delivered(Ends const& ends, std::uint64_t tag, Bytes bytes) {
  for (auto const* end : {&ends.sender, &ends.receiver}) {
    Done const& done = await(*end, tag);
    if (done.error) return testing::AssertionFailure() << "tag " << tag << ": " << done.error->what();
    if (done.bytes != bytes) return testing::AssertionFailure() << done.bytes << " bytes in place of " << bytes;
    if (!done.intact) return testing::AssertionFailure() << "tag " << tag << " has wrong bytes";
  }
  return testing::AssertionSuccess();
}

testing::AssertionResult Rig::transfers(Ends const& ends, std::uint64_t tag, Bytes bytes) {
  ends.receiver.receive(tag, bytes);
  ends.sender.send(tag, bytes);
  return delivered(ends, tag, bytes);
}

std::function<std::optional<std::string>(std::string)> replacing(std::string expression, std::string replacement) {
  return [=](std::string text) {
    regex_t compiled;
    regmatch_t match;
    EXPECT_EQ(regcomp(&compiled, expression.c_str(), REG_EXTENDED), 0);
    if (regexec(&compiled, text.c_str(), 1, &match, 0) == 0) {
      text.replace(match.rm_so, match.rm_eo - match.rm_so, replacement);
    }
    regfree(&compiled);
    return text;
  };
}

std::size_t countOf(Peer const& peer, char const* folder) {
  std::filesystem::directory_iterator const entries(fmt::format("/proc/{}/{}", peer.pid(), folder));
  return std::distance(begin(entries), end(entries));
}

}  // namespace kvferry::test
