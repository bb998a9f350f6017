#!/usr/bin/env bash
# Runs clang-format, clang-tidy, ruff and mypy over the project, or over the given C++ files. `./run lint` sets it up.
set -euo pipefail
cd "$(dirname "$0")/.."

if (($#)); then
  files=("$@")
else
  mapfile -t files < <(git ls-files -co --exclude-standard '*.cpp' '*.hpp' '*.cu' '*.cuh')
  build/lint-venv/bin/ruff format --check .
  build/lint-venv/bin/ruff check .
  build/lint-venv/bin/mypy
fi

clang-format-19 --dry-run --Werror "${files[@]}"

tidy=$(command -v clang-tidy-22 || command -v clang-tidy-19)
includes=(-Ibuild/lint/include)
for folder in */include; do includes+=("-I$folder"); done

# Sources that the build leaves out, or gives to nvcc, get their flags here. Headers are checked through the sources.
tidy_one() {
  local file=$1 own=(-std=c++20 "-I${1%%/*}/src" "-I${1%%/*}" "${includes[@]}")
  case $file in
    *.cu) "$tidy" --quiet "$file" -- "${own[@]}" -x cuda --cuda-host-only --cuda-path="$cuda" -Wno-unknown-cuda-version \
      -isystem "$cuda/include/cccl" -D__stcs=__stwt ;; # Clang lacks this one store intrinsic.
    */no_cuda/* | examples/*) "$tidy" --quiet "$file" -- "${own[@]}" -Itests ;;
    *) "$tidy" --quiet -p build/lint --extra-arg=-Wno-{unknown-warning-option,ignored-optimization-argument} \
      --extra-arg=-Wno-deprecated-declarations "$file" ;;
  esac
}

nvcc=$(sed -n 's/^KVFERRY_NVCC:FILEPATH=\(\/.*\)/\1/p' build/lint/CMakeCache.txt)
cuda=${nvcc%/bin/nvcc}
skip='\.(hpp|cuh)$'
[[ -n $cuda ]] || skip+='|/cuda/'
printf '%s\n' "${files[@]}" | { grep -vE "$skip" || true; } |
  xargs -r -n 1 -P "$(nproc)" bash -c "$(declare -p tidy includes cuda; declare -f tidy_one)"'; tidy_one "$1"' -
echo "lint: ${#files[@]} C++ files are clean"
