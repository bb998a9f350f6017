#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "kvferry/detail/ucx_settings.hpp"
#include "ucx/workarounds.hpp"

namespace kvferry::detail::transport::ucx {

/// A UCP context for active messages, and the memory registered with it. It must outlive its workers.
class UcpContext {
 public:
  explicit UcpContext(UcxSettings const& settings);
  UcpContext(UcpContext const&) = delete;
  UcpContext& operator=(UcpContext const&) = delete;
  ~UcpContext();

  ucp_context_h get() const { return context_.get(); }

  /// Each as "TRANSPORT/DEVICE". Empty if they are unknown.
  std::vector<std::string> const& devices() const { return resources_.devices; }
  bool has(std::string_view transport) const;
  bool hasCuda() const { return has("cuda_copy"); }
  bool hasRdma() const { return resources_.rdmaDomains != 0; }

  /// Whether an RDMA device can read and write such memory. For a GPU, that is GPUDirect RDMA.
  bool canRegisterForRdma(Memory memory);

  ucp_mem_h registerBuffer(std::byte* data, Bytes size, Memory memory);

 private:
  ucp_mem_h map(std::byte* data, Bytes size, Memory memory);

  Owner<ucp_context, ucp_cleanup> context_;
  ContextResources resources_;
  std::vector<ucp_mem_h> registrations_;
};

inline ucs_memory_type_t memoryType(Memory memory) {
  return memory.isCuda() ? UCS_MEMORY_TYPE_CUDA : UCS_MEMORY_TYPE_HOST;
}

}  // namespace kvferry::detail::transport::ucx
