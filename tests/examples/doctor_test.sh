#!/usr/bin/env bash
# Usage: doctor_test.sh TRAIN_GPT FP8OPT TEXT
# Real runs that go wrong, and what `fp8opt doctor` makes of them.
set -euo pipefail

program=$1
command=$2
text=$3
folder=$(mktemp -d)
trap 'rm -rf "$folder"' EXIT
cd "$folder"

train() {
  "$program" --text "$text" --layers 3 --width 32 --heads 2 --context 8 --batch 8 --steps 100 --threads 1 \
    --validation-bytes 256 --sample 0 "$@" >output 2>&1
}

fail() {
  echo "expected $1 in:"
  cat "$2"
  exit 1
}

expect() { grep -qE -- "$2" "$1" || fail "$2" "$1"; }

# Its first finding, or "none".
diagnosis_is() {
  "$command" doctor "$1" --json >report || true
  [[ $(grep -m 1 '"id"' report || echo none) == *$2* ]] || fail "a first finding of $2" report
}

train --stop-after 60 --save healthy
diagnosis_is healthy none
last=$("$command" inspect healthy | awk '$1 == "step" { print $2; exit }')
expect output "^step +$last  loss"
expect output "^saved step $last to"

train --recipe bf16_mixed --lr 3 --stop-after 40 --save rate
diagnosis_is rate diverged
expect report '"lower schedule.max_lr to 0\.0'

# This one dies with the loss scale at its floor. Its last sound checkpoint has to outlive that.
for keep in "" --keep-last=1; do
  rm -rf died died-before
  train --lr 30 --stop-after 1 --save died $keep
  if train --resume died --save died $keep; then fail "an error" output; fi
  step=$(sed -n 's/^train_gpt: step \([0-9]*\):.*/\1/p' output)
  diagnosis_is died diverged
  expect report "\"step\": $step,"
  if [[ -n $keep ]]; then expect report '"resume_from": "died/step-'; else diagnosis_is died-before none; fi
done

# Going back as advised saves the run.
earlier=$(sed -n 's/.*"resume_from": "\(.*\)".*/\1/p' report)
rate=$(sed -n 's/.*lower schedule.max_lr to \([-0-9.e]*\)".*/\1/p' report)
train --resume "$earlier" --keep-settings --lr "$rate" --save died --keep-last=1 --stop-after 60
diagnosis_is died none
