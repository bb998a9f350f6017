#!/usr/bin/env bash
# Runs each fuzz target with libFuzzer, AddressSanitizer and UndefinedBehaviorSanitizer. `./run fuzz` builds them first.
#
#   ./run fuzz [SECONDS [TARGET...]]     10 s each by default, for message, machine, framing, chunk, ticket and config
#
# Corpora and failing inputs go to build/fuzz, and `build/fuzz/TARGET FILE` replays one with the variable below.
set -euo pipefail
cd "$(dirname "$0")/../../.."

seconds=${1:-10}
targets=("${@:2}")
((${#targets[@]})) || targets=(message machine framing chunk ticket config)
out=build/fuzz
export UCX_MEM_MMAP_HOOK_MODE=none # Its hooks would overwrite the sanitizer's own.

for target in "${targets[@]}"; do
  ln -sf bin/fuzzer "$out/$target"
  if ! "$out/$target" -max_total_time="$seconds" -timeout=25 -artifact_prefix="$out/$target-" "$out/$target.corpus" \
    >"$out/$target.log" 2>&1; then
    tail -n 60 "$out/$target.log"
    exit 1
  fi
  echo "$target: $(tail -n 1 "$out/$target.log")"
done
