#pragma once

#include <atomic>
#include <functional>
#include <thread>

#include "client/http_connection.hpp"
#include "kvferry/layout.hpp"

namespace kvferry::server {

/// Holds a server's pool mapped for as long as the connection that stands for the attachment is open.
class Attachment {
 public:
  Attachment(std::string id, HttpConnection connection, std::shared_ptr<void> mapping,
             std::function<void()> onDetached);
  ~Attachment();

  std::string const& id() const { return id_; }
  bool alive() const { return alive_; }

 private:
  std::string id_;
  HttpConnection connection_;
  std::atomic<bool> alive_ = true;
  std::thread watcher_;
};

}  // namespace kvferry::server
