#!/usr/bin/env bash
# Builds the CPU path with Clang, and for aarch64 under qemu, and runs GCC's build on an emulated AVX-512. Each runs
# tests of formats and optimizers, and has to print the digests that GCC's native build does. For Debian on x86-64.
# Needs clang, libomp-dev, g++-aarch64-linux-gnu, qemu-user and what run_on_avx512.sh does. Arguments choose among
# clang, aarch64 and avx512.
set -euo pipefail
cd "$(dirname "$0")/../.."
work=$PWD/build-portability
suites=(tensor_tests optimizer_tests runtime_resume_tests)

# The dependencies are unpacked into a folder, so the system gains no architecture.
fetch_arm_packages() {
  [[ ! -d $work/arm64/usr ]] || return 0
  mkdir -p "$work"/apt/{lists/partial,packages}
  local apt=(apt-get -qq -o APT::Architecture=arm64 -o APT::Architectures=arm64 -o "Dir::State::Lists=$work/apt/lists"
    -o Dir::State::Status=/dev/null -o "Dir::Cache=$work/apt")
  "${apt[@]}" update
  (cd "$work/apt/packages" && "${apt[@]}" download libhwy{1,-dev} 'libspdlog1.*[0-9]$' libspdlog-dev 'libfmt[0-9]+$' \
    libfmt-dev libgtest-dev libgmock-dev)
  for package in "$work"/apt/packages/*.deb; do dpkg-deb --extract "$package" "$work/arm64"; done
}

# usage: check NAME RUNNER CMAKE_OPTION...
check() {
  local folder=$work/$1 runner=$2 suite
  shift 2
  cmake --preset release -B "$folder" --log-level=WARNING -DFP8OPT_WERROR=ON -DFP8OPT_{CUDA,MPI,LAYERS}"=OFF" \
    -DFP8OPT_BUILD_{TOOLS,EXAMPLES}"=OFF" "$@" >/dev/null
  cmake --build "$folder" --target print_digests "${suites[@]}" -- --quiet
  "$runner" "$folder/bin/print_digests" | diff "$work/digests" -
  for suite in "${suites[@]}"; do "$runner" "$folder/bin/$suite" --gtest_brief=1; done
  echo "${folder##*/}: $(wc -l <"$work/digests") digests are equal, and the tests pass"
}

mkdir -p "$work"
[[ -e build/build.ninja ]] || make configure
cmake --build build --target print_digests -- --quiet
build/bin/print_digests >"$work/digests"

(($# > 0)) || set -- clang aarch64 avx512
for platform in "$@"; do
  case $platform in
    clang) check clang env -DCMAKE_C_COMPILER=clang -DCMAKE_CXX_COMPILER=clang++ ;;
    aarch64)
      fetch_arm_packages
      libraries=$work/arm64/usr/lib/aarch64-linux-gnu
      export QEMU_LD_PREFIX=/usr/aarch64-linux-gnu QEMU_SET_ENV=LD_LIBRARY_PATH=$libraries
      check aarch64 qemu-aarch64 -DCMAKE_SYSTEM_NAME=Linux -DCMAKE_SYSTEM_PROCESSOR=aarch64 \
        -DCMAKE_C_COMPILER=aarch64-linux-gnu-gcc -DCMAKE_CXX_COMPILER=aarch64-linux-gnu-g++ \
        -DCMAKE_CROSSCOMPILING_EMULATOR=qemu-aarch64 "-DCMAKE_PREFIX_PATH=$work/arm64/usr"
      ;;
    avx512)
      cmake --build build --target tensor_tests optimizer_tests -- --quiet
      tools/dev/run_on_avx512.sh build/bin/print_digests | diff "$work/digests" -
      for suite in tensor_tests optimizer_tests; do tools/dev/run_on_avx512.sh "build/bin/$suite" --gtest_brief=1; done
      echo "avx512: $(wc -l <"$work/digests") digests are equal, and the tests pass"
      ;;
    *)
      echo "usage: $0 [clang] [aarch64] [avx512]" >&2
      exit 2
      ;;
  esac
done
