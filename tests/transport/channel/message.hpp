#pragma once

#include <sys/socket.h>

#include <cstdint>
#include <cstring>
#include <optional>
#include <string>

namespace kvferry::test {

/// What a test and a node tell each other, one packet each.
struct Message {
  enum class Kind {
    // To a node.
    Open,
    Send,
    Receive,
    Close,
    Destroy,
    Settle,  ///< Answered once every lane has done what it was told and has nothing more to do.
    Audit,   ///< Answered with whether the slots of completed operations were left alone.
    // From a node.
    Answer,
    Ready,
    Failed,
    Done,
    // Both ways.
    Signal,
  };

  struct Fields {
    Kind kind = Kind::Answer;
    unsigned channel = 0;
    unsigned lane = 0;
    std::uint64_t tag = 0;
    std::uint64_t bytes = 0;
    int code = -1;  ///< An ErrorCode, a Link or a Channel::End.
    bool flag = false;
  };

  Fields fields;
  std::string text;

  void writeTo(int socket) const {
    std::string const packet = std::string(reinterpret_cast<char const*>(&fields), sizeof fields) + text;
    ::send(socket, packet.data(), packet.size(), MSG_NOSIGNAL);
  }

  /// Nothing once the other side has gone.
  static std::optional<Message> readFrom(int socket) {
    std::string packet(64 << 10, '\0');
    auto const size = ::recv(socket, packet.data(), packet.size(), 0);
    if (size < static_cast<ssize_t>(sizeof(Fields))) return std::nullopt;
    Message message;
    std::memcpy(&message.fields, packet.data(), sizeof(Fields));
    message.text = packet.substr(sizeof(Fields), size - sizeof(Fields));
    return message;
  }
};

}  // namespace kvferry::test
