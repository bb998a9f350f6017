#pragma once

#include <optional>
#include <string>

#include "cli/model_options.hpp"
#include "harness/launch.hpp"
#include "kvferry/detail/pool_layout.hpp"
#include "kvferry/transceiver_options.hpp"

namespace kvferry::benchmarks {

/// How one side keeps its cache.
struct SideConfig {
  Topology topology;
  std::uint32_t blockSize = 16;
  detail::MemoryOrder order = detail::MemoryOrder::TokenMajor;
  Memory memory;
  bool anyGpu = false;  ///< "cuda" with no number: the ranks of a host spread over its GPUs.

  /// "tp=2, cuda, 16 tokens a block, token-major"
  std::string toString() const;
};

/// The options that `bench` and `replay` share.
class PairOptions {
 public:
  tools::ModelOptions model;
  TransceiverOptions transceiver{.listen = ""};
  std::string data = "random";  ///< Or "normal", or a file.
  std::string rendezvous;
  std::string traceFile;
  bool stream = false;
  bool json = false;

  void declare(tools::Command& command);

  SideConfig context() const { return sideFrom(context_); }
  SideConfig generation() const { return sideFrom(generation_); }
  LaunchOptions launchOptions() const;

  /// Throws InvalidArgument or Unsupported for what no job could run. Touches no GPU.
  void validate(CacheSpec const& spec) const;

 private:
  struct SideFlags {
    Topology topology;
    std::optional<std::uint32_t> blockSize;
    std::optional<detail::MemoryOrder> order;
    std::optional<std::string> memory;
  };

  static void declareSide(tools::Command& command, std::string const& name, SideFlags& flags);
  void declareTransceiver(tools::Command& command);
  SideConfig sideFrom(SideFlags const& flags) const;

  std::uint32_t blockSize_ = 16;
  detail::MemoryOrder order_ = detail::MemoryOrder::TokenMajor;
  std::string memory_ = "host";
  SideFlags context_;
  SideFlags generation_;
};

}  // namespace kvferry::benchmarks
