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

# A file that this build leaves out, such as one under no_cuda/, borrows its neighbours' flags.
tidy=$(command -v clang-tidy-22 || command -v clang-tidy-19)
skip='\.(hpp|cuh|cu)$'
grep -q 'nvcc' build/lint/compile_commands.json || skip+='|/cuda/'
printf '%s\n' "${files[@]}" | { grep -vE "$skip" || true; } |
  xargs -r -n 1 -P "$(nproc)" "$tidy" --quiet -p build/lint --extra-arg=-Wno-unknown-warning-option \
    --extra-arg=-Wno-ignored-optimization-argument --extra-arg=-Wno-deprecated-declarations
echo "lint: ${#files[@]} C++ files are clean"
