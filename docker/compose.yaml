# A context and a generation server on one host, with their caches in host memory, and a directory of their prefixes:
#   export KVFERRY_SECRET=$(openssl rand -hex 32)
#   docker compose -f docker/compose.yaml up --build --wait
# The APIs take HTTPS. kvferry's clients need only the secret, and curl needs what this prints:
#   docker compose -f docker/compose.yaml exec -T context kvferry certificate
# For GPUs add: -f docker/compose.cuda.yaml
name: kvferry

x-server: &server
  image: kvferry:cpu
  pull_policy: never
  restart: unless-stopped
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  # All that the direct path needs, besides one user. The volume takes its owner from the image's folder.
  volumes: ["sockets:/run/kvferry-sockets"]
  environment:
    KVFERRY_MODEL: ${KVFERRY_MODEL:-llama-3.1-8b}
    # Name the weights: a built-in model says nothing of them.
    KVFERRY_REVISION: ${KVFERRY_REVISION:-}
    KVFERRY_CACHE_SIZE: ${KVFERRY_CACHE_SIZE:-1GiB}
    KVFERRY_LISTEN: 0.0.0.0:7400
    KVFERRY_HTTP: 0.0.0.0:8400
    KVFERRY_SECRET_FILE: /run/secrets/kvferry
    KVFERRY_SOCKET_DIR: /run/kvferry-sockets
    KVFERRY_DIRECTORY: redis://directory:6379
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
  context:
    <<: *server
    build: {context: .., dockerfile: docker/Dockerfile, target: cpu}
    command: [serve, --role=context, --advertise=context]
    ports: ["127.0.0.1:8400:8400"]

  generation:
    <<: *server
    command: [serve, --role=generation, --advertise=generation]
    ports: ["127.0.0.1:8401:8400"]

  # It holds only hints, which the servers write again when it restarts, so it keeps nothing on disk. It has no password
  # and no published port.
  directory:
    image: valkey/valkey:8-alpine
    command: [valkey-server, --save, "", --maxmemory, 256mb, --maxmemory-policy, volatile-lru]
    user: valkey
    restart: unless-stopped
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    healthcheck:
      test: [CMD, valkey-cli, ping]
      interval: 5s
      timeout: 3s

volumes:
  sockets: {}

secrets:
  kvferry:
    environment: KVFERRY_SECRET
