#!/usr/bin/env bash
# Tests many ranks over NCCL, with a GPU for each.
# Needs: NCCL, from the system or from pip, and two GPUs.
# Limit: 120 s
# shellcheck source=tools/dev/gpu_kit/kit/common.sh
source "$KIT/common.sh"

need_program nccl_tests "NCCL, here and where the kit is made"
export RANKS=$((GPUS < ${RANKS:-4} ? GPUS : ${RANKS:-4}))
# Two processes on a GPU could each wait for a peer that the other keeps from running.
run_tests 1 "$BUILD/bin/nccl_tests" || exit
((RANKS > 1)) || leave_out "the tests pass on one rank, but traffic between ranks needs two GPUs"
