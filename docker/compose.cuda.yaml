# Puts the pair's caches on GPUs:
#   docker compose -f docker/compose.yaml -f docker/compose.cuda.yaml up --build --wait
# Both servers see every GPU, so that each can map the other's memory.

x-gpus: &gpus
  image: kvferry:cuda
  deploy:
    resources:
      reservations:
        devices:
          - {driver: nvidia, count: all, capabilities: [gpu]}

services:
  context:
    <<: *gpus
    build: {target: cuda}
    environment:
      KVFERRY_MEMORY: ${CONTEXT_MEMORY:-cuda:0}

  generation:
    <<: *gpus
    environment:
      KVFERRY_MEMORY: ${GENERATION_MEMORY:-cuda:0}
