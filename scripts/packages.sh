#!/usr/bin/env bash
# Installs the Debian 12 or Ubuntu 24.04 packages that are missing from the given sets.
# Usage: scripts/packages.sh build|runtime|test|lint|clang|python|engines|compare|rdma ...
set -euo pipefail

if ! command -v apt-get >/dev/null; then
  echo "kvferry: there is no apt-get here, so nothing is installed; CMake will name whatever is missing." >&2
  exit 0
fi

installed() { [[ $(dpkg-query -W -f='${db:Status-Status}' "$1" 2>/dev/null) == installed ]]; }

# shellcheck source=/dev/null
if [[ $(. /etc/os-release && echo "${VERSION_CODENAME:-}") == bookworm ]]; then
  boost=libboost-url1.81-dev tidy=clang-tidy-22 libraries=(libboost-url1.81.0 libhiredis0.14 libhwy1 libminizip1 libssl3 libspdlog1.10 libyaml-cpp0.7)
else
  boost=libboost-url-dev tidy=clang-tidy-19 libraries=(libboost-url1.83.0 libhiredis1.1.0 libhwy1t64 libminizip1t64 libssl3t64 libspdlog1.12 libyaml-cpp0.8)
fi

wanted=()
for set in "$@"; do
  case $set in
    build) wanted+=(g++ cmake ninja-build ccache "$boost" libucx-dev libssl-dev libfmt-dev libspdlog-dev libcli11-dev
                    nlohmann-json3-dev rapidjson-dev libminizip-dev zlib1g-dev libyaml-cpp-dev libhwloc-dev libhwy-dev
                    libhiredis-dev prometheus-cpp-dev) ;;
    runtime) wanted+=(libucx0 libhwloc15 libfmt9 libprometheus-cpp-core1.0 "${libraries[@]}" curl) ;;
    test) wanted+=(libgtest-dev libgmock-dev openmpi-bin iproute2 nftables curl openssl jq python3 redis-server
                   prometheus) ;;
    lint) wanted+=(git clang-format-19 "$tidy" python3-venv) ;;
    clang) wanted+=(clang-19 libclang-rt-19-dev llvm-19) ;;  # llvm-19 names the frames in a sanitizer's report.
    python) wanted+=(git python3-venv python3-dev patchelf iproute2) ;;
    engines) wanted+=(util-linux iproute2) ;;
    compare) wanted+=(util-linux iproute2 ibverbs-providers libnuma1 curl) ;;
    rdma) wanted+=(qemu-system-x86 busybox-static cpio kmod xz-utils zstd ibverbs-providers iproute2 util-linux) ;;
    *) echo "kvferry: '$set' is not a set of packages" >&2; exit 2 ;;
  esac
done

missing=()
for package in "${wanted[@]}"; do installed "$package" || missing+=("$package"); done

# Debian 12's msgpack-cxx depends on Boost 1.74, which it does not need and which cannot stand beside 1.81. So there its
# headers are unpacked into /usr/local.
unpacked=()
if [[ " $* " == *" build "* && ! -e /usr/include/msgpack.hpp && ! -e /usr/local/include/msgpack.hpp ]]; then
  if [[ $boost == libboost-url-dev ]]; then missing+=(libmsgpack-cxx-dev); else unpacked=(libmsgpack-cxx-dev); fi
fi
((${#missing[@]} + ${#unpacked[@]})) || exit 0

root=()
if ((EUID != 0)); then
  command -v sudo >/dev/null || { echo "kvferry: ask an administrator to run: $0 $*" >&2; exit 1; }
  root=(sudo)
fi
echo "kvferry: installing ${missing[*]} ${unpacked[*]}" >&2
"${root[@]}" apt-get update -qq >&2
"${root[@]}" env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends "${missing[@]}" >/dev/null

# These packages start a service. The tests run their own on loopback, so stop any that this script has just installed.
for service in prometheus redis-server; do
  if [[ " ${missing[*]} " == *" $service "* && -d /run/systemd/system ]]; then
    "${root[@]}" systemctl disable --now --quiet "$service" >&2
  fi
done

if ((${#unpacked[@]})); then
  scratch=$(mktemp -d)
  trap 'rm -rf "$scratch"' EXIT
  (cd "$scratch" && apt-get download -qq -o APT::Sandbox::User="$(id -un)" "${unpacked[@]}" && dpkg -x ./*.deb .)
  "${root[@]}" cp -r "$scratch"/usr/include /usr/local/
fi
