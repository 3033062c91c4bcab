#!/usr/bin/env bash
# Builds the kit's programs, runs stages on this machine's GPU, and ends with a summary.
set -uo pipefail

usual_stages=(smoke timings suites layers ranks nccl libtorch python profile sanitizers)

# From the comments at the top of a stage's script.
describe() {
  printf '  %-11s %s\n' "$(basename "$1" .sh)" "$(sed -n '2s/^# //p' "$1")"
  sed -n 's/^# Needs: /              Needs /p' "$1"
}

usage() {
  cat <<END
usage: run.sh [--logs FOLDER] [--limit SECONDS] [--total SECONDS] [STAGE...]

Links fp8opt's test programs, and then checks and times them on this machine's GPU.

  --logs FOLDER    where to write STAGE.log for each stage, and summary.log (default: logs)
  --limit SECONDS  the time limit of every stage, in place of each one's own
  --total SECONDS  the time limit of the whole run (default: $total)

The host needs no network. It needs Linux on the kind of processor that made the kit, nvcc and a driver for
the kit's CUDA version, CMake 3.22, Ninja, 16 GB of GPU memory, and a g++ and C library no older than the kit's.

If you name no stage, these run: ${usual_stages[*]}.
One that fails or hangs does not stop the next. One that lacks what it needs is LEFT OUT.
$(for file in "$KIT"/stages/*.sh; do describe "$file"; done)

To add a stage, put a script in stages/. Its last line of output goes into the summary, and the exit status 77
means that it was left out. You may edit the kernels in src/, and the next run compiles those that have changed.
A change to a structure that they share with the host's code needs a new kit.

Environment variables:
  VARIANTS              for sweep, such as 'CHUNK=4096 ELEMENTS=8,RESIDENT=6' for two variants; the constants
                        are in src/include/fp8opt/detail/optimizer/cuda/tuning.h
  CASES                 the benchmark's cases, such as 'state/* grad/f32'
  BENCH_OPTIONS         options for the benchmark; build/bin/gpu_bench --help explains them and its columns
  RANKS                 the number of ranks in the stages ranks and nccl (default: 4)
  PYTHON                an interpreter that has PyTorch (default: python3)
  CUDA_VISIBLE_DEVICES  the GPUs to use
  BUILD                 the folder to build in (default: build, inside the kit)

Exit status:
  0  Every chosen stage passed.
  1  A stage failed, timed out, or was not reached in time.
  2  Nothing ran: there is no GPU, the build failed, or an argument is wrong.
  3  Nothing failed, but a stage was left out.
END
}

refuse() {
  echo "run.sh: $1" >&2
  exit 2
}

KIT=$(cd "$(dirname "$0")" && pwd)
logs=logs limit="" total=570 stages=()
while (($# > 0)); do
  case $1 in
    --help) usage && exit 0 ;;
    --logs | --limit | --total)
      (($# > 1)) || refuse "$1 needs a value"
      printf -v "${1#--}" %s "$2"
      shift
      ;;
    *) if [[ -f $KIT/stages/$1.sh ]]; then stages+=("$1"); else refuse "there is no stage '$1'; see --help"; fi ;;
  esac
  shift
done
for seconds in ${limit:+"$limit"} "$total"; do
  [[ $seconds =~ ^[1-9][0-9]*$ ]] || refuse "a limit is in whole seconds, and '$seconds' is not"
done
((${#stages[@]} > 0)) || stages=("${usual_stages[@]}")
mkdir -p "$logs" "${BUILD:=$KIT/build}" || exit 2
LOGS=$(realpath "$logs") BUILD=$(realpath "$BUILD")
export KIT BUILD LOGS PYTHON=${PYTHON:-python3} FP8OPT_TEST_DATA=$BUILD/host/data
export PATH=$PATH:${CUDA_HOME:-/usr/local/cuda}/bin

status=0
: >"$LOGS/summary.log"
record() { printf '%-11s %-10s %6s  %s\n' "$@" >>"$LOGS/summary.log"; }

# Ends with the status $1. The stages that are still waiting get $2 for a reason.
finish() {
  for name in "${waiting[@]}"; do record "$name" "NOT RUN" "" "$2"; done
  for name in "${usual_stages[@]}"; do
    [[ " ${stages[*]} " == *" $name "* ]] || record "$name" "not chosen" "" ""
  done
  printf '\n== Summary\n'
  cat "$LOGS/summary.log"
  exit "$1"
}

# Runs a script, shows and logs its output, and records its result beside its last line. Returns its status.
run_stage() {
  local name=$1 script=$2 start=$SECONDS result verdict
  local seconds=${limit:-$(sed -n 's/^# Limit: \([0-9]*\) s$/\1/p' "$script")} left=$((total - SECONDS))
  seconds=$((${seconds:-60} < left ? ${seconds:-60} : left > 0 ? left : 1))
  echo "== $name"
  # Through a file, since a process that outlived the stage would hold a pipe open.
  : >"$LOGS/$name.log"
  timeout --kill-after=5 "$seconds" bash "$script" </dev/null >>"$LOGS/$name.log" 2>&1 &
  local group=$! # timeout leads one, which holds all that the stage starts
  tail --lines=+1 --follow --sleep-interval=0.1 --pid=$group "$LOGS/$name.log" &
  wait $group
  result=$?
  kill -KILL -- -$group 2>/dev/null
  wait
  case $result in
    0) verdict=passed ;;
    77) verdict="LEFT OUT" status=$((status == 0 ? 3 : status)) ;;
    124 | 137) verdict="TIMED OUT" status=1 ;;
    *) verdict=FAILED status=1 ;;
  esac
  record "$name" "$verdict" "$((SECONDS - start)) s" "$(tail --lines=1 "$LOGS/$name.log" | cut -c1-110)"
  return $result
}

waiting=("${stages[@]}") stop=""
trap 'stop="The run was interrupted."' INT TERM # which also ends the wait for a stage

limit="" run_stage build "$KIT/build.sh" || finish 2 "The programs could not be built."
GPUS=$(timeout 60 "$BUILD/bin/gpu_bench" --probe) || finish 2 "There is no GPU that fp8opt can use."
echo "GPUs: $GPUS"
export GPUS=${GPUS%% *}

for name in "${stages[@]}"; do
  ((SECONDS < total)) || stop="The $total seconds of --total were used up."
  [[ -z $stop ]] || finish 1 "$stop"
  waiting=("${waiting[@]:1}")
  run_stage "$name" "$KIT/stages/$name.sh"
done
finish $status ""
