#pragma once

#include <fmt/core.h>
#include <unistd.h>

#include <cstdio>
#include <string>

#include "kvferry/units.hpp"

namespace kvferry::benchmarks {

/// One line on standard error, if that is a terminal. It leaves nothing behind.
class ProgressBar {
 public:
  ProgressBar(std::size_t total, bool wanted) : total_(total), shown_(wanted && ::isatty(STDERR_FILENO) != 0) {}
  ProgressBar(ProgressBar const&) = delete;
  ProgressBar& operator=(ProgressBar const&) = delete;
  ~ProgressBar() {
    if (shown_) std::fputs("\r\033[K", stderr);
  }

  void update(std::size_t done) {
    constexpr std::size_t kWidth = 32;
    auto const now = Clock::now();
    if (!shown_ || now < drawn_ + std::chrono::milliseconds(100)) return;
    drawn_ = now;
    fmt::print(stderr, "\r[{:<{}}] {} of {} requests, {:.1f} s\033[K", std::string(done * kWidth / total_, '='), kWidth,
               done, total_, std::chrono::duration<double>(now - start_).count());
  }

 private:
  std::size_t total_;
  bool shown_;
  TimePoint start_ = Clock::now();
  TimePoint drawn_{};
};

}  // namespace kvferry::benchmarks
