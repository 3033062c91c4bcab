#!/bin/bash
# Fuzzes each checkpoint reader under ASan and UBSan. Usage: tests/fuzz/run.sh [SECONDS_EACH [READER...]]
# It needs Clang with its libFuzzer and OpenMP run-times (Debian: clang libclang-rt-dev libomp-dev).
set -euo pipefail
cd "$(dirname "$0")/../.."

build='build-fuzz'
cmake -B $build -G Ninja -DCMAKE_C_COMPILER="${CC:-clang}" -DCMAKE_CXX_COMPILER="${CXX:-clang++}" \
  -DCMAKE_BUILD_TYPE=Debug -DCMAKE_CXX_FLAGS_DEBUG='-O1 -gline-tables-only' -DFP8OPT_CUDA=OFF \
  -DFP8OPT_SANITIZE=fuzzer-no-link,address,undefined
cmake --build $build --target manifest_fuzzer safetensors_fuzzer

mkdir -p $build/corpus/{manifest,safetensors}
for fixture in tests/data/checkpoint-*; do
  cp "$fixture/manifest.json" "$build/corpus/manifest/${fixture##*/}"
done
cp tests/data/checkpoint-v2/*-index.safetensors $build/corpus/manifest/
cp tests/data/checkpoint-v1/*.safetensors tests/data/checkpoint-v2/*-index.safetensors $build/corpus/safetensors/
printf '\x38\0\0\0\0\0\0\0%s' '{"a":{"dtype":"F16","shape":[1,2],"data_offsets":[0,4]}}1234' > $build/corpus/safetensors/small
readers=("${@:2}")
((${#readers[@]} > 0)) || readers=(manifest safetensors)
for reader in "${readers[@]}"; do
  "$build/bin/${reader}_fuzzer" -max_total_time="${1:-120}" -timeout=20 -dict=tests/fuzz/words.dict \
    -artifact_prefix=$build/ -print_final_stats=1 "$build/corpus/$reader"
done
