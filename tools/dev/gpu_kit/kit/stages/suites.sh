#!/usr/bin/env bash
# Runs the test suites, and compares the GPU with the CPU.
# Limit: 180 s
# shellcheck source=tools/dev/gpu_kit/kit/common.sh
source "$KIT/common.sh"

run_tests 8 "$BUILD/bin/gpu_tests"
