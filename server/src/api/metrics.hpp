#pragma once

#include "http/exchange.hpp"
#include "service/service.hpp"

namespace kvferry::server {

/// In Prometheus's text format.
Response describeMetrics(Service& service);

}  // namespace kvferry::server
