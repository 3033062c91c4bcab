#!/usr/bin/env bash
# Tests the layers on cuBLASLt.
# Needs: cuBLASLt, from the CUDA Toolkit or from pip.
# Limit: 90 s
# shellcheck source=tools/dev/gpu_kit/kit/common.sh
source "$KIT/common.sh"

need_program layers_gpu_tests "BLAS where the kit is made, and cuBLASLt here"
run_tests 4 "$BUILD/bin/layers_gpu_tests"
