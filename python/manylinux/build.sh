#!/usr/bin/env bash
# Builds manylinux wheels into dist/ with conda-forge's compiler and libraries, and checks each one.
set -euo pipefail
cd -P "$(dirname "$0")/../.."

usage() {
  cat <<'TEXT'
Usage: ./run wheel [--cuda 13.0|12.9] [PYTHON...]

  --cuda  The CUDA Toolkit to build with. The default is 13.0, which needs driver 580 or later.
  PYTHON  3.10, 3.11 or 3.12. The default is 3.12, whose wheel also serves every later Python.
TEXT
}

fail() {
  echo "kvferry: $*" >&2
  exit 1
}

cuda=13.0 pythons=()
while (($#)); do
  case $1 in
    --cuda=*) cuda=${1#*=} ;;
    --cuda) cuda=${2:-} && shift ;;
    3.10 | 3.11 | 3.12) pythons+=("$1") ;;
    --help | -h) usage && exit ;;
    *) usage >&2 && fail "'$1' is neither an option nor one of those versions of Python" ;;
  esac
  shift || true
done
[[ $cuda == 13.0 || $cuda == 12.9 ]] || fail "--cuda takes 13.0 or 12.9, not '$cuda'"
[[ $(uname -sm) == "Linux x86_64" ]] || fail "wheels are built on x86-64 Linux, and this is $(uname -sm)"
conda=$(type -P micromamba || type -P mamba || type -P conda) ||
  fail "./run wheel takes its compiler from conda-forge, and needs micromamba, mamba or conda on the PATH"

# Usage: environment FOLDER PACKAGE...
# The folder is made again when the list changes, or if making it was interrupted.
environment() {
  local folder=$1
  shift
  [[ -f $folder/packages && $(<"$folder/packages") == "$*" ]] && return
  echo "Installing conda-forge's packages into $folder" >&2
  rm -rf "$folder"
  "$conda" create --yes --quiet --prefix "$folder" --override-channels --channel conda-forge "$@" >&2
  echo "$*" >"$folder/packages"
}

toolchain=$PWD/build/wheel/cuda$cuda
mapfile -t packages < <(grep -v '^#' python/manylinux/packages.txt)
environment "$toolchain" "${packages[@]}" "cuda-version=$cuda"
# hwloc needs libxml2. This build of it does without ICU's 36 MB, and so cannot share an environment with Boost.
libxml2=$PWD/build/wheel/libxml2
environment "$libxml2" 'libxml2-16=2.15.4=hbdfff7e_*'

# Usage: compile PYTHON_VERSION FOLDER
# Leaves a wheel in FOLDER that still needs the toolchain's libraries.
compile() (
  local target=$toolchain/bin/x86_64-conda-linux-gnu
  # Nothing of the caller's own compiler, libraries or choice of GPUs may reach the wheel.
  unset CFLAGS CPPFLAGS CUDAFLAGS CUDAARCHS CPATH CPLUS_INCLUDE_PATH LIBRARY_PATH LD_LIBRARY_PATH UCX_ROOT CUDA_HOME \
    CUDA_PATH CUDAToolkit_ROOT NVCC_PREPEND_FLAGS NVCC_APPEND_FLAGS CMAKE_ARGS CONDA_PREFIX
  export PATH=$toolchain/bin:$PATH CMAKE_PREFIX_PATH=$toolchain CMAKE_GENERATOR=Ninja
  export CMAKE_LIBRARY_PATH=$toolchain/x86_64-conda-linux-gnu/sysroot/usr/lib64
  export CC=$target-gcc CXX=$target-g++ CUDAHOSTCXX=$target-g++
  export CXXFLAGS="-fstack-protector-strong -ffile-prefix-map=$PWD/="
  export LDFLAGS="-Wl,--as-needed,-z,relro,-z,now,-rpath-link,$toolchain/lib"
  export CCACHE_BASEDIR=$PWD CCACHE_NOHASHDIR=1 CMAKE_BUILD_PARALLEL_LEVEL=${CMAKE_BUILD_PARALLEL_LEVEL:-$(nproc)}
  "build/wheel/python$1/bin/python" -m pip wheel --verbose --no-deps --no-build-isolation --no-index --wheel-dir "$2" \
    --config-settings={build-dir="build/wheel/cuda$cuda-python$1",wheel.py-api=cp312} \
    --config-settings=cmake.define.{KVFERRY_CUDA=ON,CMAKE_CUDA_COMPILER="$toolchain/bin/nvcc"} \
    --config-settings=cmake.define.{CMAKE_{CXX,CUDA}_COMPILER_LAUNCHER=ccache,CMAKE_FIND_USE_CMAKE_SYSTEM_PATH=OFF} .
)

# Usage: step MODULE ARGS...
step() { PATH=$toolchain/x86_64-conda-linux-gnu/bin:$PATH PYTHONPATH=$PWD/python "$python" -m "manylinux.$1" "${@:2}"; }

scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
mkdir -p dist
for version in "${pythons[@]:-3.12}"; do
  python=$PWD/build/wheel/python$version/bin/python
  environment "$PWD/build/wheel/python$version" "python=$version" 'pip>=25.1'
  "$python" -m pip install --quiet --disable-pip-version-check --root-user-action=ignore --group wheel
  compile "$version" "$scratch/$version/plain"
  step repair "$scratch/$version"/plain/*.whl "$scratch/$version" "$libxml2" "$toolchain"
  wheel=$(basename "$scratch/$version"/*.whl)
  step check "$scratch/$version/$wheel"
  mv "$scratch/$version/$wheel" dist/
  echo "Wrote dist/$wheel"
done
