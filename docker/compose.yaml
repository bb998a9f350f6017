# A context and a generation server on one host, with their caches in host memory:
#   export KVFERRY_SECRET=$(openssl rand -hex 32)
#   docker compose -f docker/compose.yaml up --build --wait
# The APIs take HTTPS. kvferry's clients need only the secret, and curl needs what this prints:
#   docker compose -f docker/compose.yaml exec -T context kvferry certificate
# For GPUs add: -f docker/compose.cuda.yaml
name: kvferry

x-image: &image
  image: kvferry:cpu
  restart: unless-stopped
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

x-server: &server
  <<: *image
  pull_policy: never
  # The direct path opens the peer's descriptors under /proc, as the same user. CUDA IPC also needs one /dev/shm.
  pid: service:namespaces
  ipc: service:namespaces
  depends_on:
    namespaces: {condition: service_started, restart: true}
  environment:
    KVFERRY_MODEL: ${KVFERRY_MODEL:-llama-3.1-8b}
    # Name the weights: a built-in model says nothing of them.
    KVFERRY_REVISION: ${KVFERRY_REVISION:-}
    KVFERRY_CACHE_SIZE: ${KVFERRY_CACHE_SIZE:-1GiB}
    KVFERRY_LISTEN: 0.0.0.0:7400
    KVFERRY_HTTP: 0.0.0.0:8400
    KVFERRY_SECRET_FILE: /run/secrets/kvferry
  secrets: [kvferry]
  ulimits:
    memlock: -1
    nofile: 65536
  # Longer than --drain-timeout.
  stop_grace_period: 30s
  healthcheck:
    test: [CMD, curl, -fs, "http://127.0.0.1:8400/readyz"]
    interval: 5s
    timeout: 3s
    start_period: 120s

services:
  # When the first process of a PID namespace ends, the kernel kills the rest. So neither server owns it, and each can
  # restart without the other.
  namespaces:
    <<: *image
    build: {context: .., dockerfile: docker/Dockerfile, target: cpu}
    entrypoint: [sleep, infinity]
    init: true
    ipc: shareable
    shm_size: 1gb
    network_mode: none
    healthcheck:
      test: [CMD, "true"]
      interval: 5s

  context:
    <<: *server
    command: [serve, --role=context, --advertise=context]
    ports: ["127.0.0.1:8400:8400"]

  generation:
    <<: *server
    command: [serve, --role=generation, --advertise=generation]
    ports: ["127.0.0.1:8401:8400"]

secrets:
  kvferry:
    environment: KVFERRY_SECRET
