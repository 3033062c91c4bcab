#!/usr/bin/env bash
# Usage: program_test.sh TRAIN_GPT [LAUNCHER...]
# Runs the program as a user would.
set -euo pipefail

program=$1
shift
launcher=("$@")
folder=$(mktemp -d)
trap 'rm -rf "$folder"' EXIT

train() {
  "${launcher[@]}" "$program" --layers 3 --width 32 --heads 2 --context 8 --experts 4 --threads 1 --steps 8 \
    --validation-bytes 256 --sample 5 "$@"
}

outcome() { tail -n 1 | grep -o '^{"validation_loss": [0-9.]*, "steps": 8, "skipped": [1-9][0-9]*'; }

for run in adamw,borrowed adamw,held muon,held; do
  gradients=${run#*,}
  settings=(--recipe fp16_with_fp8_delayed_scaling_mixed --zero 2 --batch 8 --gradients "$gradients" --held-dtype e4m3
    --optimizer "${run%,*}")
  whole=$(train "${settings[@]}" | outcome)
  train "${settings[@]}" --stop-after 3 --save "$folder/run" >/dev/null
  resumed=$(train "${settings[@]}" --resume "$folder/run" | outcome)
  if [[ $resumed != "$whole" ]]; then
    echo "with $run, the resumed run ended with $resumed, and the whole one with $whole"
    exit 1
  fi
done

refuses() {
  local message=$1
  shift
  if train "$@" >"$folder/output" 2>&1 || ! grep -qF -- "$message" "$folder/output"; then
    echo "'$*' should have failed with: $message"
    cat "$folder/output"
    exit 1
  fi
}

refuses "$folder/absent.txt" --text "$folder/absent.txt"
((${#launcher[@]} == 0)) || exit 0
refuses "unknown recipe" --recipe bf16_mixd
refuses "$folder/absent" --resume "$folder/absent"
refuses "not in {adamw,muon}" --optimizer moun
refuses "is not KEY=VALUE" --set lr
refuses "when gradients are released" --gradients released --accumulate 2

cat >"$folder/ds_config.json" <<'JSON'
{
  "train_micro_batch_size_per_gpu": 3,
  "optimizer": {"type": "Adam", "params": {"lr": "auto"}},
  "fp16": {"enabled": true, "initial_scale_power": 10}
}
JSON
train --config "$folder/ds_config.json" --lr 0.002 --peak-tflops 0.1 >"$folder/output"
grep '^step  *3 sequences' "$folder/output"
grep 'lr 2.00e-03  scale 1024 .* tokens/s .* MFU' "$folder/output"
