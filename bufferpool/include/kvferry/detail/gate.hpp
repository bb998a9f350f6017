#pragma once

#include <memory>

#include "kvferry/memory.hpp"

namespace kvferry::detail {

/// An After, fixed at the moment of the caller's call. Any one thread at a time may poll it.
class Gate {
 public:
  /// Null if there is nothing to wait for, or CUDA has finished it. For a stream it records a pooled event, on the
  /// calling thread. `memory` is the cache's, and tells which device a null stream means.
  static std::shared_ptr<Gate> capture(After const& after, Memory memory);

  virtual ~Gate() = default;

  /// Whether the work has finished. Never blocks. Throws DeviceFault.
  virtual bool isOpen() = 0;

  /// Whether isOpen() calls an After::condition.
  virtual bool runsCallersCode() const { return false; }
};

}  // namespace kvferry::detail
