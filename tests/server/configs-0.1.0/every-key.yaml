# Every key that release 0.1.0 took, but for the two other ways to size the cache. Never change this file.
---
role: generation
model: layers=4,kv_heads=4,head_size=8
kv_dtype: fp32
revision: "2026-01: tuned"
memory: host
cache_tokens: 256
block-size: 8
parallel:
  tp: 2
  stages: [1, 3]
  attention_dp: False
rank: 3
host_tier_size: 1MiB
prefix_reuse: yes
request_tokens: 64
cross_tokens: 64
step_tokens: 128

listen: 127.0.0.1:7400
advertise: localhost:7401
data_interface: lo
data_ports: 47500-47563
path: auto
require_links:
  - shared-memory
  - tcp
checksum: True
lease: &patience 45s
max_lease: 10min
timeout: *patience
peer_timeout: 10s
lanes: 1
chunk_size: 128KiB
staging_size: 2MiB
fallback_size: 2MiB
max_sms: 8
max_transfers: 100
trace_events: 10

http: 127.0.0.1:8400
secret_file: /run/secrets/kvferry
insecure: false
sequence_ttl: 2min
drain_timeout: 0
http_timeout: 20s
max_requests: 64
max_sequences: 1
log_level: warning  # or debug
...
