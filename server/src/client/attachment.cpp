#include "client/attachment.hpp"

#include "kvferry/detail/log.hpp"

namespace kvferry::server {

Attachment::Attachment(std::string id, HttpConnection connection, std::shared_ptr<void> mapping,
                       std::function<void()> onDetached)
    : id_(std::move(id)), connection_(std::move(connection)) {
  watcher_ = std::thread([this, mapping = std::move(mapping), onDetached = std::move(onDetached)]() mutable {
    detail::nameThread("kvferry-attach");
    connection_.awaitEnd();
    mapping.reset();
    try {
      if (alive_.exchange(false) && onDetached) onDetached();
    } catch (std::exception const& error) {
      detail::log(detail::LogLevel::Error, "onDetached threw: {}", error.what());
    }
    // A draining server waits for this before it frees the pool.
    connection_.hangUp();
  });
}

Attachment::~Attachment() {
  alive_ = false;
  connection_.hangUp();
  watcher_.join();
}

}  // namespace kvferry::server
