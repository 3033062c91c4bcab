#!/usr/bin/env bash
# Installs the Debian or Ubuntu packages that are missing for each purpose named: build, python, lint, package or reference.
set -euo pipefail

# "a|b" is the first of a and b that the distribution has.
build_packages=(
  g++ ccache cmake ninja-build python3 libhwy-dev nlohmann-json3-dev libspdlog-dev libcli11-dev libxxhash-dev
  libutfcpp-dev libopenblas-dev libopenmpi-dev openmpi-bin libgtest-dev libgmock-dev pkg-config
)
# Versions of clang-format disagree on details, and newer versions of clang-tidy are much faster.
lint_packages=(
  git python3-venv shellcheck 'clang-format-14|clang-format'
  'clang-tidy-22|clang-tidy-21|clang-tidy-20|clang-tidy-19|clang-tidy'
)
package_packages=(dpkg-dev file git)

is_installed() { [[ $(dpkg-query --show --showformat='${db:Status-Status}' "$1" 2>/dev/null) == installed ]]; }

is_available() { apt-cache policy "$1" | grep 'Candidate: [0-9]' >/dev/null; }

first_available() {
  local choice
  for choice in ${1//|/ }; do
    if is_available "$choice"; then break; fi
  done
  echo "$choice"
}

as_root() {
  if ((EUID == 0)); then "$@"; else sudo "$@"; fi
}

wanted=()
for purpose in "${@:-none}"; do
  case $purpose in
    build) wanted+=("${build_packages[@]}") ;;
    lint) wanted+=("${lint_packages[@]}") ;;
    package) wanted+=("${package_packages[@]}") ;;
    python) wanted+=(python3-dev python3-venv) ;;
    reference) wanted+=(doxygen) ;;
    *)
      echo "usage: $0 build|python|lint|package|reference..." >&2
      exit 2
      ;;
  esac
done

if ! command -v apt-get >/dev/null; then
  echo "This is not Debian or Ubuntu, so nothing is installed. You need the equivalents of: ${wanted[*]%%|*}"
  exit 0
fi

missing=()
for entry in "${wanted[@]}"; do
  is_installed "${entry%%|*}" || is_installed "$(LC_ALL=C first_available "$entry")" || missing+=("$entry")
done
((${#missing[@]} > 0)) || exit 0

echo "Installing missing packages with apt-get: ${missing[*]%%|*}"
if ((EUID != 0)) && ! command -v sudo >/dev/null; then
  echo "That needs root, and there is no sudo. Run this as root: $0 $*" >&2
  exit 1
fi
as_root apt-get update -qq || echo "Some package lists could not be updated; trying with those at hand." >&2

packages=()
for entry in "${missing[@]}"; do
  packages+=("$(LC_ALL=C first_available "$entry")")
done
as_root env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends "${packages[@]}" >/dev/null
