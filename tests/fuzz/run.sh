#!/bin/bash
# Fuzzes each reader under ASan and UBSan. Usage: tests/fuzz/run.sh [SECONDS_EACH [config|manifest|safetensors...]]
# It needs Clang with its libFuzzer and OpenMP run-times (Debian: clang libclang-rt-dev libomp-dev).
set -euo pipefail
cd "$(dirname "$0")/../.."

readers=("${@:2}")
((${#readers[@]} > 0)) || readers=(config manifest safetensors)

build='build-fuzz'
cmake -B $build -G Ninja -DCMAKE_C_COMPILER="${CC:-clang}" -DCMAKE_CXX_COMPILER="${CXX:-clang++}" \
  -DCMAKE_BUILD_TYPE=Debug -DCMAKE_CXX_FLAGS_DEBUG='-O1 -gline-tables-only' -DFP8OPT_CUDA=OFF \
  -DFP8OPT_SANITIZE=fuzzer-no-link,address,undefined -DCMAKE_UNITY_BUILD=ON
cmake --build $build --target "${readers[@]/%/_fuzzer}"

mkdir -p $build/corpus/{config,manifest,safetensors}
for fixture in tests/data/checkpoint-*; do
  cp "$fixture/manifest.json" "$build/corpus/manifest/${fixture##*/}"
done
cp tests/data/checkpoint-v2/*-index.safetensors $build/corpus/manifest/
cp tests/data/checkpoint-v2-compact/*-index.safetensors $build/corpus/manifest/compact-index
cp tests/data/checkpoint-v1/*.safetensors tests/data/checkpoint-v2/*-index.safetensors $build/corpus/safetensors/
printf '\x38\0\0\0\0\0\0\0%s' '{"a":{"dtype":"F16","shape":[1,2],"data_offsets":[0,4]}}1234' > $build/corpus/safetensors/small
for reader in manifest safetensors; do cp tests/fuzz/words.dict $build/$reader.dict; done

# The configuration reader's own words are its dictionary, and the recorded schedules' files its first samples.
grep -rohE '"[A-Za-z0-9_. ]+"' runtime/config runtime/recipes | grep -oE '[A-Za-z0-9_]{3,}' | sort -u |
  sed 's/.*/"&"/' >$build/config.dict
sed -n 's/^{"config": \(.*\), "applied.*/\1/p' tests/data/config/deepspeed_schedules.json |
  split -l 1 - $build/corpus/config/schedule-
cat >$build/corpus/config/own-section <<'SAMPLE'
fp16: {enabled: true, loss_scale: 0}, train_batch_size: 8, zero_optimization: {stage: 1} # note
fp8opt: {seed: 1, loss_scale: {factor: 4}, groups: [{name: '''a''', lr: 1}], schedule: {type: "warmup", stage: 2, stage_start: 3},
         recipe: {base: "fp16_with_mxfp8_mixed", fp8_margin: 1}}
SAMPLE
cat >$build/corpus/config/muon <<'SAMPLE'
optimizer: {type: "Muon", params: {muon_lr: 0.02, adam_lr: 1e-3, per_head_muon: true}}
fp8opt: {weight_average: 0.9, muon: {own_coefficients: [[2, -1.5, 0.5]]}, schedule: {type: "warmup_stable_decay"},
         groups: [{name: "a", patterns: ["*.qkv"], split: [64], betas: [0.9, 0.95], muon: {steps: 3}},
                  {name: "b", max_dims: 1, optimizer: {type: "Lion", params: {lr: 1}}}]}
SAMPLE

for reader in "${readers[@]}"; do
  timeout=20
  if [[ $reader == config ]]; then timeout=2; fi
  "$build/bin/${reader}_fuzzer" -max_total_time="${1:-120}" -timeout=$timeout -dict="$build/$reader.dict" \
    -artifact_prefix=$build/ -print_final_stats=1 "$build/corpus/$reader"
done
