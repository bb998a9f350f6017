# From the repository's root:
#   docker build -f docker/Dockerfile --target cpu -t kvferry:cpu .
#   docker build -f docker/Dockerfile --target cuda -t kvferry:cuda .

ARG CUDA_VERSION=13.0.2

# The distributions' UCX has no CUDA support. conda-forge's has, and brings the RDMA libraries that it was built with.
FROM mambaorg/micromamba:2.3.3 AS ucx
ARG CUDA_VERSION
RUN micromamba create --yes --prefix /opt/conda/envs/ucx --override-channels --channel conda-forge \
      ucx=1.22 "cuda-version=${CUDA_VERSION%.*}"

FROM nvidia/cuda:${CUDA_VERSION}-devel-ubuntu24.04 AS cuda-build
WORKDIR /src
COPY scripts/packages.sh scripts/
RUN scripts/packages.sh build
COPY --from=ucx /opt/conda/envs/ucx /opt/conda/envs/ucx
COPY . .
RUN UCX_ROOT=/opt/conda/envs/ucx ./run build

# This base has NCCL, which kvferry loads when it is asked for. The program's run path leads to the UCX above.
FROM nvidia/cuda:${CUDA_VERSION}-runtime-ubuntu24.04 AS cuda
RUN --mount=source=scripts/packages.sh,target=/packages.sh \
    /packages.sh runtime && rm -rf /var/lib/apt/lists/* && useradd --uid 10001 --user-group kvferry && \
    install -d -m 700 -o kvferry -g kvferry /run/kvferry-sockets
COPY --from=ucx --chown=0:0 /opt/conda/envs/ucx /opt/conda/envs/ucx
COPY --from=cuda-build /src/build/release/bin/kvferry /usr/local/bin/
USER 10001:10001
RUN kvferry --version
EXPOSE 7400 8400
HEALTHCHECK --interval=5s --timeout=3s --start-period=120s CMD ["curl", "-fs", "http://127.0.0.1:8400/readyz"]
ENTRYPOINT ["kvferry"]
CMD ["--help"]

FROM debian:12-slim AS cpu-build
WORKDIR /src
COPY scripts/packages.sh scripts/
RUN scripts/packages.sh build
COPY . .
RUN ./run build

FROM debian:12-slim AS cpu
RUN --mount=source=scripts/packages.sh,target=/packages.sh \
    /packages.sh runtime && rm -rf /var/lib/apt/lists/* && useradd --uid 10001 --user-group kvferry && \
    install -d -m 700 -o kvferry -g kvferry /run/kvferry-sockets
COPY --from=cpu-build /src/build/release/bin/kvferry /usr/local/bin/
USER 10001:10001
RUN kvferry --version
EXPOSE 7400 8400
HEALTHCHECK --interval=5s --timeout=3s --start-period=120s CMD ["curl", "-fs", "http://127.0.0.1:8400/readyz"]
ENTRYPOINT ["kvferry"]
CMD ["--help"]
