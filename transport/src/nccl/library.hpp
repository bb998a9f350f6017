#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>

#include "kvferry/detail/transport.hpp"

/// All that the NCCL transport needs of NCCL and CUDA, so that the rest of it can be tested without either.
namespace kvferry::detail::transport::nccl {

/// Two ranks and a stream. Transfers have no tags: they match, and finish, in the order in which they were begun.
class PairCommunicator {
 public:
  /// After abort().
  virtual ~PairCommunicator() = default;

  /// Whether initialisation and every begin() have taken effect. Throws the communicator's error, if it has one.
  virtual bool settled() = 0;

  /// A send or a receive, as the end is. Only when settled().
  virtual void begin(std::byte* data, Bytes size) = 0;

  /// How many transfers have left the GPU. One that was aborted at either end counts too, whatever it moved.
  virtual std::uint64_t finished() = 0;

  /// Ends every transfer, and may take long. Only finished() may be called meanwhile, from another thread.
  virtual void abort() noexcept = 0;

  /// After abort(): whether nothing can touch a buffer any more.
  virtual bool drained() noexcept = 0;
};

/// Thread-safe.
class Library {
 public:
  virtual ~Library() = default;

  virtual std::string version() const = 0;

  /// A buffer whose contents do not matter, in the memory where slots must lie.
  virtual WireBuffer scratch() const = 0;

  virtual std::string newUniqueId() = 0;

  /// Starts to join the communicator with that id, which may come from the peer.
  virtual std::unique_ptr<PairCommunicator> join(std::string const& uniqueId, Channel::End end) = 0;
};

/// Both load the real library, and throw Unsupported with the cause.
std::string loadedVersion();
std::shared_ptr<Library> loadLibrary(Memory gpu);

std::unique_ptr<Transport> makeTransport(Transport::Options const& options, std::shared_ptr<Library> library);

}  // namespace kvferry::detail::transport::nccl
