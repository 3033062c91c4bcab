#!/usr/bin/env bash
# Profiles the kernels that pass over tensors, with Nsight Compute.
# Needs: ncu.
# Limit: 120 s
# shellcheck source=tools/dev/gpu_kit/kit/common.sh
source "$KIT/common.sh"

need_command ncu
read -ra cases <<<"${CASES:-state/fp8/bf16 state/minimal/e4m3 transposed/block_128x128}"
report=$(mktemp)
for name in "${cases[@]}"; do
  # One launch of each kernel, after the first, which for the casts is the constructor's.
  ncu --clock-control none --set full --kernel-id '::regex:measure_kernel|update_kernel|recast_panels_kernel:2' \
    "$BUILD/bin/gpu_bench" --size 27 --rounds 1 "$name" | tee "$report" || exit
  if ! grep -q update_kernel "$report"; then
    echo "ncu did not profile the update of $name"
    exit 1
  fi
done
echo "the profiles of ${cases[*]} are in the log"
