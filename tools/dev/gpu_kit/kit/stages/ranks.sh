#!/usr/bin/env bash
# Tests many ranks, as threads on one GPU.
# Limit: 120 s
# shellcheck source=tools/dev/gpu_kit/kit/common.sh
source "$KIT/common.sh"

export RANKS=${RANKS:-4}
echo "$RANKS ranks"
run_tests 4 "$BUILD/bin/ranks_gpu_tests"
