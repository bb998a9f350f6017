#!/usr/bin/env bash
# Builds the fuzz targets with libFuzzer, AddressSanitizer and UndefinedBehaviorSanitizer, and runs each of them.
#
#   tests/fuzz/run.sh [SECONDS [TARGET...]]     10 s each by default, for message, machine, ticket and config
#
# It needs clang 19 or later with its runtime (clang-19 and libclang-rt-19-dev), and Ninja. FUZZ_CXX names another
# compiler. Corpora and failing inputs go to build/fuzz, and `build/fuzz/TARGET FILE` replays one.
set -euo pipefail
cd "$(dirname "$0")/../.."

seconds=${1:-10}
targets=("${@:2}")
((${#targets[@]})) || targets=(message machine ticket config)
out=build/fuzz

# Only what the targets need, and unoptimised, to keep the build short.
sources=(
  tests/fuzz/{libfuzzer.cc,targets.cpp,machine_target.cpp}
  common/src/{error,log,system,units}.cpp
  kvcache/src/{dtype.cpp,{model,spec,plan}/*.cpp,layout/{sharding,topology}.cpp}
  transport/src/{link.cpp,control/{address,endpoint}.cpp}
  transceiver/src/{names.cpp,ticket.cpp,{machine,protocol}/*.cpp}
)

mkdir -p $out
{
  echo "builddir = $out"
  echo "cxx = ${FUZZ_CXX:-clang++-19} -fsanitize=fuzzer,address,undefined -fno-sanitize-recover=all"
  echo "flags = -std=c++20 -gline-tables-only -D_GLIBCXX_ASSERTIONS -DSPDLOG_COMPILED_LIB" \
    -DSPDLOG_FMT_EXTERNAL -Itests -I{common,bufferpool,kvcache,transport,transceiver}/include \
    -I{kvcache,transport,transceiver}/src
  # shellcheck disable=SC2016
  printf '%s\n' 'rule compile' '  command = $cxx $flags -MD -MF $out.d -c $in -o $out' '  depfile = $out.d' \
    'rule link' '  command = $cxx $in -lspdlog -lfmt -lcrypto -o $out'
  objects=()
  for source in "${sources[@]}"; do
    objects+=("$out/objects/$source.o")
    echo "build ${objects[-1]}: compile $source"
  done
  echo "build $out/fuzzer: link ${objects[*]}"
} >$out/build.ninja
ninja -f $out/build.ninja -j "${FUZZ_JOBS:-$(nproc)}" --quiet

for target in "${targets[@]}"; do
  ln -sf fuzzer "$out/$target"
  if ! "$out/$target" -max_total_time="$seconds" -timeout=25 -artifact_prefix="$out/$target-" "$out/$target.corpus" \
    >"$out/$target.log" 2>&1; then
    tail -n 60 "$out/$target.log"
    exit 1
  fi
  echo "$target: $(tail -n 1 "$out/$target.log")"
done
