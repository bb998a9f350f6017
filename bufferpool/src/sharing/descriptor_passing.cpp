#include "sharing/descriptor_passing.hpp"

#include <poll.h>
#include <sys/socket.h>

#include <array>
#include <cstring>

#include "kvferry/detail/fail.hpp"
#include "kvferry/detail/log.hpp"

namespace kvferry::detail::bufferpool {
namespace {

/// The kernel takes 253 in a message, and a process may have as few as 1,024 in all.
constexpr std::size_t kBatch = 64;

/// One more displaces the oldest.
constexpr std::size_t kMostClients = 256;

constexpr Duration kPauseAfterError = std::chrono::milliseconds(50);

struct Rights {
  alignas(cmsghdr) std::array<char, CMSG_SPACE(kBatch * sizeof(int))> bytes{};
};

bool sendAnswer(FileDescriptor const& socket, std::string text, std::vector<FileDescriptor> const& descriptors) {
  iovec part{text.data(), text.size()};
  msghdr message{.msg_iov = &part, .msg_iovlen = 1};
  Rights rights;
  if (!descriptors.empty()) {
    message.msg_control = rights.bytes.data();
    message.msg_controllen = CMSG_SPACE(descriptors.size() * sizeof(int));
    auto* const header = CMSG_FIRSTHDR(&message);
    header->cmsg_len = CMSG_LEN(descriptors.size() * sizeof(int));
    header->cmsg_level = SOL_SOCKET;
    header->cmsg_type = SCM_RIGHTS;
    for (std::size_t i = 0; i < descriptors.size(); ++i) {
      int const fd = descriptors[i].get();
      std::memcpy(CMSG_DATA(header) + i * sizeof fd, &fd, sizeof fd);
    }
  }
  return ::sendmsg(socket.get(), &message, MSG_NOSIGNAL) > 0;
}

std::deque<FileDescriptor> descriptorsIn(msghdr const& message) {
  std::deque<FileDescriptor> descriptors;
  auto const* const header = CMSG_FIRSTHDR(&message);
  if (header == nullptr || header->cmsg_level != SOL_SOCKET || header->cmsg_type != SCM_RIGHTS) return descriptors;
  for (std::size_t at = 0; CMSG_LEN(at + sizeof(int)) <= header->cmsg_len; at += sizeof(int)) {
    int fd = -1;
    std::memcpy(&fd, CMSG_DATA(header) + at, sizeof fd);
    descriptors.emplace_back(fd);
  }
  return descriptors;
}

[[noreturn]] void failAsHungUp() {
  fail(ErrorCode::Unsupported, "the peer closed its socket: it has ended, or withdrawn the exported memory");
}

}  // namespace

DescriptorServer::DescriptorServer(SocketFolder folder, std::string token, std::vector<Source> sources)
    : folder_(std::move(folder)),
      token_(std::move(token)),
      sources_(std::move(sources)),
      listener_(folder_.listen(token_)),
      thread_([this] { serve(); }) {}

DescriptorServer::~DescriptorServer() {
  folder_.remove(token_);
  stop_.ring();
  thread_.join();
}

void DescriptorServer::serve() const {
  nameThread("kvferry-export");
  std::vector<Client> clients;
  while (true) {
    try {
      std::vector<pollfd> watched{{stop_.fd(), POLLIN, 0}, {listener_.get(), POLLIN, 0}};
      for (auto const& client : clients) watched.push_back({client.socket.get(), POLLIN, 0});
      if (::poll(watched.data(), watched.size(), -1) < 0 && errno != EINTR) failSystem("cannot wait for importers");
      if (watched[0].revents != 0) return;
      for (std::size_t i = 0; i < clients.size(); ++i) {
        if (watched[i + 2].revents != 0 && !answer(clients[i])) clients[i].socket = {};
      }
      std::erase_if(clients, [](Client const& client) { return !client.socket; });
      if (watched[1].revents != 0) admit(clients);
    } catch (std::exception const& error) {
      // The process is out of descriptors or memory, which may pass. An importer that waits too long says so itself.
      log(LogLevel::Debug, "cannot serve the socket folder: {}", error.what());
      if (awaitSocket(stop_.fd(), POLLIN, kPauseAfterError) != 0) return;
    }
  }
}

void DescriptorServer::admit(std::vector<Client>& clients) const {
  FileDescriptor socket(::accept4(listener_.get(), nullptr, nullptr, SOCK_CLOEXEC | SOCK_NONBLOCK));
  if (!socket) failSystem("cannot accept an importer");
  if (!isThisUsers(socket)) return;
  if (clients.size() == kMostClients) clients.erase(clients.begin());
  clients.push_back({std::move(socket)});
}

bool DescriptorServer::answer(Client& client) const {
  char request = 0;
  if (::recv(client.socket.get(), &request, 1, 0) <= 0) return false;
  std::vector<FileDescriptor> batch;
  try {
    while (batch.size() < kBatch && client.next < sources_.size()) batch.push_back(sources_[client.next++]());
    if (batch.empty()) fail(ErrorCode::Protocol, "it has no more");
  } catch (Error const& error) {
    sendAnswer(client.socket, fmt::format("-{}", error.what()), {});
    return false;
  }
  return sendAnswer(client.socket, "+", batch);
}

DescriptorClient::DescriptorClient(SocketFolder const& folder, std::string const& token, Duration patience)
    : socket_(folder.connect(token)), patience_(patience) {}

FileDescriptor DescriptorClient::next() {
  if (received_.empty()) {
    if (::send(socket_.get(), "?", 1, MSG_NOSIGNAL) != 1) failAsHungUp();
    receive();
  }
  auto descriptor = std::move(received_.front());
  received_.pop_front();
  return descriptor;
}

void DescriptorClient::receive() {
  if (awaitSocket(socket_.get(), POLLIN, patience_) == 0) {
    fail(ErrorCode::Unsupported, "the peer's socket did not answer within {}", formatDuration(patience_));
  }
  std::array<char, 400> text{};
  iovec part{text.data(), text.size()};
  Rights rights;
  msghdr message{
      .msg_iov = &part, .msg_iovlen = 1, .msg_control = rights.bytes.data(), .msg_controllen = rights.bytes.size()};
  auto const size = ::recvmsg(socket_.get(), &message, MSG_CMSG_CLOEXEC);
  if (size <= 0) failAsHungUp();
  auto descriptors = descriptorsIn(message);
  if ((message.msg_flags & MSG_CTRUNC) != 0) {
    fail(ErrorCode::Unsupported,
         "this process could not take the peer's descriptors: it has too many open files (ulimit -n), or a security "
         "module forbids it");
  }
  if (text[0] != '+' || descriptors.empty()) {
    fail(ErrorCode::Unsupported, "the peer cannot give its descriptors: {}",
         printable({text.data() + 1, static_cast<std::size_t>(size) - 1}, text.size()));
  }
  received_ = std::move(descriptors);
}

}  // namespace kvferry::detail::bufferpool
