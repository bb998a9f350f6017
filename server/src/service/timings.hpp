#pragma once

#include <prometheus/histogram.h>

#include <map>

#include "kvferry/outcome.hpp"
#include "service/busy_time.hpp"

namespace kvferry::server {

/// How long the server's transfers and look-ups took, for its metrics.
struct Timings {
  struct Phases {
    prometheus::Histogram whole{buckets()};
    prometheus::Histogram waiting{buckets()};
    prometheus::Histogram moving{buckets()};
  };

  /// Bytes over busy time is the link's rate, however many fetches shared it.
  struct LinkUse {
    Bytes wireBytes = 0;
    BusyTime busy;
  };

  static prometheus::Histogram::BucketBoundaries buckets();

  /// For a transfer that has just ended. A failure, or an offer that was released unread, is left out: its times say
  /// when somebody gave up, and not how fast bytes move.
  void record(Outcome const& outcome);
  void recordLookup(Duration time);

  Phases offers;
  Phases fetches;
  prometheus::Histogram lookups{buckets()};

  /// Of fetches. Every link is here from the start, so that Prometheus sees the first increase.
  std::map<Link, LinkUse> links{
      {Link::CudaIpc, {}}, {Link::SharedMemory, {}}, {Link::Rdma, {}}, {Link::Nccl, {}}, {Link::Tcp, {}}};
};

}  // namespace kvferry::server
