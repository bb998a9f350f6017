#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "kvferry/detail/ucx_settings.hpp"
#include "ucx/library.hpp"

namespace kvferry::detail::ucx {

/// A UCP context for active messages, and the memory registered with it. It must outlive its workers.
class Context {
 public:
  explicit Context(UcxSettings const& settings);
  Context(Context const&) = delete;
  Context& operator=(Context const&) = delete;
  ~Context();

  ucp_context_h get() const { return context_.get(); }

  /// Each as "TRANSPORT/DEVICE".
  std::vector<std::string> const& devices() const { return devices_; }
  bool has(std::string_view transport) const;
  bool hasCuda() const { return has("cuda_copy"); }
  bool hasRdma() const { return rdmaDomains_ != 0; }

  /// Whether an RDMA device can read and write such memory. For a GPU, that is GPUDirect RDMA.
  bool canRegisterForRdma(Memory memory);

  ucp_mem_h registerBuffer(std::byte* data, Bytes size, Memory memory);

 private:
  void listDevices();
  ucp_mem_h map(std::byte* data, Bytes size, Memory memory);

  Owner<ucp_context, ucp_cleanup> context_;
  std::vector<std::string> devices_;
  std::uint64_t rdmaDomains_ = 0;  ///< A bit for each, by UCX's index.
  std::vector<ucp_mem_h> registrations_;
};

bool isRdma(std::string_view transport);

inline ucs_memory_type_t memoryType(Memory memory) {
  return memory.isCuda() ? UCS_MEMORY_TYPE_CUDA : UCS_MEMORY_TYPE_HOST;
}

}  // namespace kvferry::detail::ucx
