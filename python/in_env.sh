#!/usr/bin/env bash
# Usage: python/in_env.sh ENV GROUP [ARGS...]
#
# Makes the virtual environment ENV if it is not there, installs one of pyproject.toml's dependency groups and a fresh
# wheel of kvferry (kept in ENV/wheel), and runs its Python with ARGS.
set -euo pipefail
root=$(realpath "$(dirname "$0")/..")
env=$(realpath -m "${1:?name an environment}")
group=${2:?name a dependency group}
shift 2

[[ -x $env/bin/python ]] || python3 -m venv "$env"
# Compiling only the modules that are imported is much faster than compiling all of PyTorch and vLLM.
unset PYTHONDONTWRITEBYTECODE
install() { "$env/bin/python" -m pip install --quiet --disable-pip-version-check --no-compile "$@"; }
echo "Installing the '$group' packages of pyproject.toml into $env" >&2
install 'pip>=25.1'
install --group "$root/pyproject.toml:$group"

# The same compiler and flags as ./run, so that ccache has the library's objects already.
export CXX=${CXX:-c++} CCACHE_BASEDIR=$root CCACHE_NOHASHDIR=1
command -v ccache >/dev/null && export CMAKE_CXX_COMPILER_LAUNCHER=ccache CMAKE_CUDA_COMPILER_LAUNCHER=ccache
[[ -n ${CI:-} ]] && export CMAKE_ARGS="${CMAKE_ARGS:-} -DKVFERRY_WERROR=ON"
export CMAKE_BUILD_PARALLEL_LEVEL=${CMAKE_BUILD_PARALLEL_LEVEL:-$(nproc)}

echo "Building kvferry's wheel" >&2
rm -f "$env"/wheel/kvferry-*.whl
"$env/bin/python" "$root/python/build_wheel.py" "$env/wheel" >&2
install --no-deps --force-reinstall "$env"/wheel/kvferry-*.whl

[[ $# -eq 0 ]] || exec "$env/bin/python" "$@"
