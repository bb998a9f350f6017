#!/usr/bin/env bash
# Usage: tests/python/run.sh ENV [PYTEST ARGS...]
#
# Runs the Python tests against a fresh wheel, in the virtual environment ENV, which is made if it is not there.
set -euo pipefail
env=$(realpath -m "${1:?name a virtual environment}")
cd "$(dirname "$0")/../.."
exec python/in_env.sh "$env" test -m pytest --wheel-folder="$env/wheel" "${@:2}"
