# shellcheck shell=bash
# What the stages share. A stage's last line of output goes into the summary.
set -uo pipefail

# Several processes share the cores, so idle threads should sleep, not spin.
export OMP_WAIT_POLICY=passive OPENBLAS_NUM_THREADS=1

leave_out() {
  echo "$1"
  exit 77
}

need_program() { [[ -x $BUILD/bin/$1 ]] || leave_out "$1 was not built, as it needs $2"; }
need_command() { command -v "$1" >/dev/null || leave_out "$1 is not on the PATH"; }

# Runs a benchmark program on CASES, or else on the patterns given.
bench() {
  local program=$1 cases options
  shift
  read -ra cases <<<"${CASES:-$*}"
  read -ra options <<<"${BENCH_OPTIONS:-}"
  env -u OMP_WAIT_POLICY "$BUILD/bin/$program" "${options[@]}" "${cases[@]}"
}

# Runs a command that ends in a GoogleTest program as several processes, since an error of CUDA's stays with
# its process and fails all that follows there. Output comes as it is made, so a hang leaves its test's name.
run_tests() {
  local processes=$1 output jobs=() index broken=0
  shift
  output=$(mktemp -d)
  for ((index = 0; index < processes; ++index)); do
    # Without the subshell, bash can forget that the first command of a finished pipeline was killed.
    (GTEST_TOTAL_SHARDS=$processes GTEST_SHARD_INDEX=$index "$@" 2>&1 | tee "$output/$index" |
      sed -u -E "/^(\[(-|=){10}\]|Note: |Running main|$)/d; s/^/$index: /") &
    jobs+=($!)
  done
  for index in "${jobs[@]}"; do wait "$index" || ((++broken)); done
  local passed failed skipped
  passed=$(cat "$output"/* | grep -c '^\[       OK \]')
  failed=$(cat "$output"/* | grep -c '^\[  FAILED  \].* ms)$')
  skipped=$(cat "$output"/* | grep -c '^\[  SKIPPED \].* ms)$')
  rm -r "$output"
  echo "$passed passed, $failed failed, $skipped skipped; $broken of $processes processes failed"
  ((broken == 0 && failed == 0 && passed > 0))
}
