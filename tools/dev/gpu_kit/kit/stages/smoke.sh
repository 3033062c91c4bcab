#!/usr/bin/env bash
# Runs the example, and a few steps beside the CPU.
# Limit: 60 s
# shellcheck source=tools/dev/gpu_kit/kit/common.sh
source "$KIT/common.sh"

"$BUILD/bin/cuda_loop" && "$BUILD/bin/gpu_bench" --size 16 --rounds 1 'state/fp8/*'
