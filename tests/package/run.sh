#!/usr/bin/env bash
# Builds and runs a consumer outside the checkout in each way named: installed, tarball or fetched.
# The first two take what is in build/. With "lacking", it checks what a build says about missing libraries.
set -euo pipefail
root=$(cd "$(dirname "$0")/../.." && pwd)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cp -r "$root/tests/package/consumer" "$scratch"
cd "$scratch"

quietly() {
  local output
  output=$("$@" 2>&1) && return
  echo "$output" >&2
  return 1
}

consume() {
  local folder=$1
  shift
  quietly cmake -S consumer -B "$folder" -G Ninja "-DMPIRUN=$root/tests/comm/mpirun.sh" "$@"
  quietly cmake --build "$folder" --parallel "$(nproc)"
  quietly ctest --test-dir "$folder" --output-on-failure --no-tests=error
  echo "passed: $folder"
}

has_cuda() { grep -q 'FP8OPT_CUDA:BOOL=ON' "$root/build/CMakeCache.txt"; }

without_cuda_or_mpi=("-DCMAKE_DISABLE_FIND_PACKAGE_"{CUDAToolkit,MPI}"=ON")

installed() {
  quietly cmake --install "$root/build" --prefix "$scratch/first"
  mv first moved
  if grep -rF "$root" moved --include='*.cmake' --include='*.pc'; then return 1; fi
  moved/bin/fp8opt recipes >/dev/null

  # Only the public names, what the update kernel of a user's rule calls, and what the libtorch adapter catches.
  local internal='^(\w+ )*fp8opt::detail::(check_cuda|warn_cuda|DeviceGuard|CudaStream|NonFiniteWeight)'
  nm -DC --defined-only --format=just-symbols moved/lib*/libfp8opt*.so | grep -vE "$internal|^$|:$" >symbols
  grep -q fp8opt_step symbols
  if grep -vE '^((typeinfo|typeinfo name|vtable) for )?fp8opt(_|::)' symbols; then return 1; fi
  if grep -E '^(\w+ )*fp8opt::detail::' symbols; then return 1; fi

  local cuda_rule=OFF
  if has_cuda; then cuda_rule=ON; fi
  consume installed-shared "-DCMAKE_PREFIX_PATH=$scratch/moved" '-DFP8OPT_COMPONENTS=mpi;layers' \
    -DCUDA_RULE=$cuda_rule -DCMAKE_CUDA_ARCHITECTURES=90
  consume installed-static "-DCMAKE_PREFIX_PATH=$scratch/moved" '-DFP8OPT_COMPONENTS=static;mpi;layers'

  local flags
  read -ra flags < <(pkg-config --cflags --libs moved/lib*/pkgconfig/fp8opt.pc)
  cc -std=c99 -O2 "$root/examples/c_arena/main.c" "${flags[@]}" -lm -o c_arena
  LD_LIBRARY_PATH=$(echo moved/lib*) quietly ./c_arena checkpoint 20
  echo "passed: pkg-config"
}

tarball() {
  quietly cpack --config "$root/build/CPackConfig.cmake" -G TGZ -B archives
  mkdir unpacked
  tar -xf archives/*.tar.gz -C unpacked --strip-components=1
  consume tarball "-DCMAKE_PREFIX_PATH=$scratch/unpacked" "${without_cuda_or_mpi[@]}"

  # Layers that need cuBLASLt are refused by name, before the linker would fail.
  has_cuda || return 0
  if cmake tarball -DFP8OPT_COMPONENTS=layers >refusal 2>&1; then return 1; fi
  grep -q 'CUDAToolkit' refusal
}

fetched() {
  mkdir origin
  git -C "$root" ls-files -z --cached --others --exclude-standard |
    tar -C "$root" --null --files-from=- --ignore-failed-read -c | tar -C origin -x
  git -C origin init --quiet --initial-branch=main
  git -C origin add --all
  git -C origin -c user.name=test -c user.email=test@example.invalid commit --quiet --message=copy
  consume fetched "-DFP8OPT_URL=file://$scratch/origin" -DFP8OPT_CUDA=OFF "${without_cuda_or_mpi[@]}" \
    -DCMAKE_UNITY_BUILD=ON
}

lacking() {
  if cmake -S "$root" -B lacking -DCMAKE_DISABLE_FIND_PACKAGE_{hwy,CLI11,Python}=ON -DFP8OPT_PYTHON=ON >refusal 2>&1; then return 1; fi
  grep -q 'sudo apt-get install libhwy-dev libcli11-dev python3-dev$' refusal
  echo "passed: lacking"
}

for way in "${@:-none}"; do
  case $way in
    installed) installed ;;
    tarball) tarball ;;
    fetched) fetched ;;
    lacking) lacking ;;
    *)
      echo "usage: $0 installed|tarball|fetched|lacking..." >&2
      exit 2
      ;;
  esac
done
