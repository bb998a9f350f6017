#include <dlfcn.h>

#include <array>
#include <thread>

#include "bench/ceiling.hpp"
#include "kvferry/detail/cuda.hpp"
#include "kvferry/detail/fail.hpp"

namespace kvferry::benchmarks {
namespace {

/// A plain, blocking communicator over the whole job, which shares no code with the NCCL transport.
/// It calls the NCCL that the transport has loaded, through signatures that have not changed since NCCL 2.7.
class BlockingCommunicator {
 public:
  explicit BlockingCommunicator(ProcessGroup& world) {
    if (!library_) detail::fail(ErrorCode::Unsupported, "cannot load NCCL: {}", ::dlerror());
    UniqueId id{};
    if (world.rank() == 0) call("ncclGetUniqueId", &id);
    id = unpack<UniqueId>(world.broadcast(pack(id)));
    call("ncclCommInitRank", &handle_, static_cast<int>(world.size()), id, static_cast<int>(world.rank()));
  }

  BlockingCommunicator(BlockingCommunicator const&) = delete;
  BlockingCommunicator& operator=(BlockingCommunicator const&) = delete;
  ~BlockingCommunicator() { function<int(void*)>("ncclCommAbort")(handle_); }

  /// Queues this rank's part of the ceiling's transfer, as one group.
  void exchange(Testbed const& bed, void* data, CudaStream stream) const {
    auto const post = [&](char const* operation, std::size_t size, unsigned peer) {
      call(operation, data, size, kInt8, static_cast<int>(peer), handle_, stream);
    };
    auto const rank = bed.world().rank();
    call("ncclGroupStart");
    if (bed.receives()) post("ncclRecv", bed.bytesInto(rank), partnerOf(bed, rank));
    for (auto const peer : servedBy(bed)) post("ncclSend", bed.bytesInto(peer), peer);
    call("ncclGroupEnd");
  }

 private:
  struct UniqueId {
    std::array<char, 128> bytes;
  };

  static constexpr int kInt8 = 0;

  template <class Signature>
  Signature* function(char const* name) const {
    return reinterpret_cast<Signature*>(::dlsym(library_, name));
  }

  template <class... Args>
  void call(char const* name, Args... args) const {
    auto* const found = function<int(Args...)>(name);
    if (found == nullptr) detail::fail(ErrorCode::Unsupported, "this NCCL has no {}", name);
    if (int const result = found(args...); result != 0) {
      detail::fail(ErrorCode::System, "{} failed: {}", name, function<char const*(int)>("ncclGetErrorString")(result));
    }
  }

  void* library_ = ::dlopen("libnccl.so.2", RTLD_NOW);  // NCCL cannot be unloaded.
  void* handle_ = nullptr;
};

}  // namespace

Timing measureNcclCeiling(Testbed& bed) {
  auto const gpu = bed.layout().memory;
  detail::cuda::DeviceScope const scope(gpu);
  auto const buffer = ceilingBuffer(bed);
  detail::cuda::Stream const stream(gpu);
  detail::cuda::Event done(gpu);
  BlockingCommunicator communicator(bed.world());

  auto const move = [&] {
    communicator.exchange(bed, buffer->data(), stream.get());
    done.record(stream.get());
    auto const deadline = Clock::now() + bed.self().transceiver.timeout;
    for (; !done.isDone(); std::this_thread::yield()) {
      if (Clock::now() > deadline) detail::fail(ErrorCode::Timeout, "a contiguous ncclSend did not finish");
    }
  };
  return {bed.sample([&] { return bed.timeTogether(move); }), "one contiguous ncclSend"};
}

}  // namespace kvferry::benchmarks
