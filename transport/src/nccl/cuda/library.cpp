#include "nccl/library.hpp"

#if __has_include(<nccl.h>)

#include <dlfcn.h>
#include <nccl.h>

#include <cstring>
#include <deque>
#include <vector>

#include "kvferry/detail/allocation.hpp"
#include "kvferry/detail/cuda.hpp"
#include "kvferry/detail/fail.hpp"

namespace kvferry::detail::transport::nccl {
namespace {

/// The first release whose non-blocking communicators can be aborted at any moment.
constexpr int kOldestVersion = 21800;

constexpr Bytes kScratchBytes = 1_MiB;

/// The library is never unloaded, since its threads may outlive a communicator.
class NcclApi {
  static void* load() {
    // A process that has PyTorch's NCCL must not get a second one.
    void* handle = dlopen("libnccl.so.2", RTLD_NOW | RTLD_NOLOAD);
    if (handle == nullptr) handle = dlopen("libnccl.so.2", RTLD_NOW | RTLD_LOCAL);
    if (handle == nullptr) fail(ErrorCode::Unsupported, "NCCL cannot be loaded: {}", dlerror());
    return handle;
  }

  template <class Function>
  Function* find(char const* name) const {
    void* const address = dlsym(handle_, name);
    if (address == nullptr) fail(ErrorCode::Unsupported, "this NCCL is too old: it lacks {}", name);
    return reinterpret_cast<Function*>(address);
  }

  void* const handle_ = load();

 public:
  /// A failure is not remembered, because the process may load NCCL later.
  static NcclApi const& get() {
    static NcclApi const api;
    return api;
  }

  /// Returns whether the call has taken effect.
  bool check(ncclResult_t result, std::string_view action) const {
    if (result == ncclSuccess || result == ncclInProgress) return result == ncclSuccess;
    ErrorCode code = ErrorCode::System;
    if (result == ncclRemoteError) code = ErrorCode::PeerLost;
    if (result == ncclInvalidUsage) code = ErrorCode::Unsupported;
    char const* const detail = getLastError(nullptr);
    fail(code, "NCCL could not {}: {}. {}", action, getErrorString(result),
         printable(detail != nullptr ? detail : "", 400));
  }

#define KVFERRY_NCCL_FUNCTION(member, name) decltype(name)* const member = find<decltype(name)>(#name)
  KVFERRY_NCCL_FUNCTION(getVersion, ncclGetVersion);
  KVFERRY_NCCL_FUNCTION(getErrorString, ncclGetErrorString);
  KVFERRY_NCCL_FUNCTION(getLastError, ncclGetLastError);
  KVFERRY_NCCL_FUNCTION(getUniqueId, ncclGetUniqueId);
  KVFERRY_NCCL_FUNCTION(initRank, ncclCommInitRankConfig);
  KVFERRY_NCCL_FUNCTION(getAsyncError, ncclCommGetAsyncError);
  KVFERRY_NCCL_FUNCTION(abort, ncclCommAbort);
  KVFERRY_NCCL_FUNCTION(send, ncclSend);
  KVFERRY_NCCL_FUNCTION(receive, ncclRecv);
#undef KVFERRY_NCCL_FUNCTION
};

constexpr int kReceivingRank = 0;
constexpr int kSendingRank = 1;

class NcclCommunicator final : public PairCommunicator {
 public:
  NcclCommunicator(Memory gpu, ncclUniqueId const& id, Channel::End end)
      : gpu_(gpu), sending_(end == Channel::End::Sending), stream_(gpu), afterAbort_(gpu) {
    cuda::DeviceScope const device(gpu_);
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    config.blocking = 0;
    api_.check(api_.initRank(&communicator_, 2, id, sending_ ? kSendingRank : kReceivingRank, &config),
               "create a communicator");
  }

  bool settled() override {
    cuda::DeviceScope const device(gpu_);
    ncclResult_t state = ncclSuccess;
    api_.check(api_.getAsyncError(communicator_, &state), "report its state");
    if (!api_.check(state, finished_ == 0 ? "connect to the peer" : "move a chunk")) return false;
    // A non-blocking call may launch its kernel from another thread, so the event has had to wait until now.
    if (unmarked_) mark();
    return true;
  }

  void begin(std::byte* data, Bytes size) override {
    cuda::DeviceScope const device(gpu_);
    unmarked_ = true;
    api_.check(sending_ ? api_.send(data, size, ncclUint8, kReceivingRank, communicator_, stream_.get())
                        : api_.receive(data, size, ncclUint8, kSendingRank, communicator_, stream_.get()),
               "queue a chunk");
  }

  std::uint64_t finished() override {
    for (; !marks_.empty() && marks_.front().isDone(); marks_.pop_front(), ++finished_) {
      spareMarks_.push_back(std::move(marks_.front()));
    }
    return finished_;
  }

  void abort() noexcept override {
    try {
      cuda::DeviceScope const device(gpu_);
      api_.abort(communicator_);
      afterAbort_.record(stream_.get());
    } catch (Error const&) {
      // A context that has failed runs no kernel, and the event reports it as drained.
    }
  }

  bool drained() noexcept override {
    try {
      return afterAbort_.isDone();
    } catch (Error const&) {
      return true;
    }
  }

 private:
  void mark() {
    if (spareMarks_.empty()) spareMarks_.emplace_back(gpu_);
    spareMarks_.back().record(stream_.get());
    marks_.push_back(std::move(spareMarks_.back()));
    spareMarks_.pop_back();
    unmarked_ = false;
  }

  NcclApi const& api_ = NcclApi::get();
  Memory const gpu_;
  bool const sending_;
  cuda::Stream stream_;
  cuda::Event afterAbort_;
  ncclComm_t communicator_ = nullptr;
  std::deque<cuda::Event> marks_;  ///< One behind each transfer on the stream.
  std::vector<cuda::Event> spareMarks_;
  bool unmarked_ = false;
  std::uint64_t finished_ = 0;
};

class NcclLibrary final : public Library {
 public:
  explicit NcclLibrary(Memory gpu) : version_(loadedVersion()), scratch_(Allocation::plain(gpu, kScratchBytes)) {}

  std::string version() const override { return version_; }
  WireBuffer scratch() const override { return {scratch_->data(), kScratchBytes, scratch_->memory()}; }

  std::string newUniqueId() override {
    cuda::DeviceScope const device(scratch_->memory());
    ncclUniqueId id{};
    NcclApi::get().check(NcclApi::get().getUniqueId(&id), "open its bootstrap port");
    return {id.internal, sizeof id.internal};
  }

  std::unique_ptr<PairCommunicator> join(std::string const& uniqueId, Channel::End end) override {
    ncclUniqueId id{};
    if (uniqueId.size() != sizeof id.internal)
      fail(ErrorCode::Protocol, "the peer's NCCL id has {} bytes", uniqueId.size());
    std::memcpy(id.internal, uniqueId.data(), sizeof id.internal);
    return std::make_unique<NcclCommunicator>(scratch_->memory(), id, end);
  }

 private:
  std::string const version_;
  std::shared_ptr<Allocation> const scratch_;  ///< One for all channels, because freeing it waits for the whole GPU.
};

}  // namespace

std::string loadedVersion() {
  int code = 0;
  NcclApi::get().check(NcclApi::get().getVersion(&code), "tell its version");
  auto version = fmt::format("{}.{}.{}", code / 10000, code / 100 % 100, code % 100);
  if (code < kOldestVersion) fail(ErrorCode::Unsupported, "NCCL {} is too old: kvferry needs 2.18 or later", version);
  return version;
}

std::shared_ptr<Library> loadLibrary(Memory gpu) { return std::make_shared<NcclLibrary>(gpu); }

}  // namespace kvferry::detail::transport::nccl

#else

namespace kvferry::detail::transport::nccl {

constexpr char const* kNoNccl = "kvferry was built without NCCL's header, nccl.h";

std::string loadedVersion() { throw Error(ErrorCode::Unsupported, kNoNccl); }
std::shared_ptr<Library> loadLibrary(Memory /*gpu*/) { throw Error(ErrorCode::Unsupported, kNoNccl); }

}  // namespace kvferry::detail::transport::nccl

#endif
