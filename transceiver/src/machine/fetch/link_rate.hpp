#pragma once

#include <optional>

#include "kvferry/units.hpp"

namespace kvferry::detail::transceiver {

/// The rate of the latest fetches from one sender. A long one counts for more than a short one.
class LinkRate {
 public:
  void add(Bytes bytes, Duration took) {
    bytes_ = bytes_ * kKept + static_cast<double>(bytes);
    seconds_ = seconds_ * kKept + std::chrono::duration<double>(took).count();
  }

  std::optional<double> bytesPerSecond() const {
    return bytes_ > 0 && seconds_ > 0 ? std::optional(bytes_ / seconds_) : std::nullopt;
  }

 private:
  static constexpr double kKept = 0.875;

  double bytes_ = 0;
  double seconds_ = 0;
};

}  // namespace kvferry::detail::transceiver
