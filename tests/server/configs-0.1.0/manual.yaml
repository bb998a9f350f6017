role: context
model: llama-3.1-8b
memory: cuda:0
cache_size: 40GiB
parallel: {tp: 2}
require_links: [rdma, cuda-ipc]
