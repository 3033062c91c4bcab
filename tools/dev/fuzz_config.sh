#!/usr/bin/env bash
# Fuzzes the configuration reader with libFuzzer, under ASan and UBSan. Needs clang and its runtime libraries.
# Usage: tools/dev/fuzz_config.sh [SECONDS] [FOLDER_OF_SAMPLES...]
set -euo pipefail

root=$(cd "$(dirname "$0")/../.." && pwd)
out=$root/build/fuzz
seconds=${1:-120}
mkdir -p "$out/corpus"

# One translation unit of the reader alone compiles much faster than the library.
for source in "$root"/runtime/config/*.cpp "$root"/tensor/{text,log,format}.cpp "$root"/tests/fuzz/config_fuzzer.cpp; do
  case $source in
    */meter.cpp | */metrics_file.cpp | */flops.cpp | */gpus.cpp) ;;
    *) echo "#include \"$source\"" ;;
  esac
done >"$out/all.cpp"
read -ra spdlog < <(pkg-config --cflags --libs spdlog)
clang++ -std=c++20 -O1 -g -fsanitize=fuzzer,address,undefined -fno-sanitize-recover=all \
  -I"$root" -I"$root/include" "$out/all.cpp" "${spdlog[@]}" -o "$out/config_fuzzer"

# The reader's own words are the dictionary, and the recorded schedules' files are the first samples.
grep -ohE '"[A-Za-z0-9_. ]+"' "$root"/runtime/config/*.{cpp,h} | grep -oE '[A-Za-z0-9_]{3,}' | sort -u |
  sed 's/.*/"&"/' >"$out/dictionary"
sed -n 's/^{"config": \(.*\), "applied.*/\1/p' "$root/tests/data/config/deepspeed_schedules.json" |
  split -l 1 - "$out/corpus/schedule-"
cat >"$out/corpus/own-section" <<'SAMPLE'
fp16: {enabled: true, loss_scale: 0}, train_batch_size: 8, zero_optimization: {stage: 1} # note
fp8opt: {seed: 1, loss_scale: {factor: 4}, groups: [{name: '''a''', lr: 1}], schedule: {type: "warmup", stage: 2, stage_start: 3},
         recipe: {base: "fp16_with_mxfp8_mixed", fp8_margin: 1}}
SAMPLE

"$out/config_fuzzer" -max_total_time="$seconds" -timeout=2 -dict="$out/dictionary" -artifact_prefix="$out/" \
  "$out/corpus" "${@:2}"
