#!/usr/bin/env bash
# Usage: benchmarks/peers/run.sh ENV [ARGS...]
#
# Installs a fresh wheel of kvferry and the peers' own packages in the virtual environment ENV, and runs the benchmark.
set -euo pipefail
root=$(realpath "$(dirname "$0")/../..")
env=$(realpath -m "${1:?name a virtual environment}")
shift

install() { "$env/bin/python" -m pip install --quiet --disable-pip-version-check --no-compile "$@"; }

"$root/python/in_env.sh" "$env" compare

if ! nvidia-smi -L >/dev/null 2>&1; then
  # Mooncake's other packages do not load without the driver.
  peers=(nixl-cu13==1.5.2 mooncake-transfer-engine-non-cuda==0.3.13.post1)
else
  install 'torch>=2.11'
  if [[ $("$env/bin/python" -c 'import torch; print(torch.version.cuda)') == 12.* ]]; then
    peers=(nixl-cu12==1.5.2 mooncake-transfer-engine==0.3.14)
  else
    peers=(nixl-cu13==1.5.2 mooncake-transfer-engine-cuda13==0.3.14)
  fi
fi
# Their dependencies, PyTorch above all, serve parts of them that the benchmark does not use.
install --no-deps nixl==1.5.2 "${peers[@]}"

PYTHONPATH=$root/benchmarks exec "$env/bin/python" -m peers "$@"
