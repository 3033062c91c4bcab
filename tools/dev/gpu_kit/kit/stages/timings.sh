#!/usr/bin/env bash
# Times the benchmark's cases, and PyTorch's fused AdamW.
# Needs: PyTorch with CUDA, for the comparison.
# Limit: 180 s
# shellcheck source=tools/dev/gpu_kit/kit/common.sh
source "$KIT/common.sh"

table=$(mktemp)
bench gpu_bench '*' | tee "$table"
ours=$?
"$PYTHON" "$KIT/torch_adamw.py"
theirs=$?

((ours == 0)) || tail --lines=1 "$table"
((ours == 0 && theirs == 0)) || exit $((ours != 0 ? 1 : theirs))
awk '$6 == "same" && (!name || $1 == "state/fp8/bf16") { name = $1; time = $4; share = $5 }
  END { print name " takes " time " ms for a billion, at " share " of a copy; " $0 }' "$table"
