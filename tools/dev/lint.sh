#!/usr/bin/env bash
# Checks the files named, or the whole project, with clang-format, clang-tidy, shellcheck, ruff and mypy.
# Any warning is a failure. clang-tidy sees a header through the .cpp files that include it.
set -euo pipefail

root=$(cd "$(dirname "$0")/../.." && pwd)
if (($# > 0)); then
  mapfile -t files < <(realpath --relative-to="$root" -- "$@")
else
  mapfile -t files < <(git -C "$root" ls-files --cached --others --exclude-standard)
fi
cd "$root"

formatted=() sources=() scripts=() python=()
for file in "${files[@]}"; do
  if (($# == 0)) && [[ ! -e $file ]]; then continue; fi
  case $file in
    *.cpp) formatted+=("$file") sources+=("$file") ;;
    *.h | *.c | *.cu) formatted+=("$file") ;;
    *.sh | .ci/run) scripts+=("$file") ;;
    *.py | *.pyi) python+=("$file") ;;
  esac
done

first_program() {
  local program
  for program in "$@"; do
    if command -v "$program"; then return; fi
  done
  echo "None of these is installed: $*. Run tools/install_packages.sh lint" >&2
  return 1
}

# Runs clang-tidy on what build/ compiles for each source: the source itself, or its folder's unity file.
tidy() {
  local clang_tidy compiled source unit units=() status=0
  clang_tidy=$(first_program clang-tidy-{22..19} clang-tidy) || return
  [[ -e build/compile_commands.json ]] || cmake --preset release >/dev/null
  compiled=$(grep -oP '"file": "\K[^"]+' build/compile_commands.json)
  for source in "$@"; do
    unit=$(grep -m1 -xF "$root/$source" <<<"$compiled" ||
      grep /Unity/ <<<"$compiled" | xargs -rd '\n' grep -lF "\"$root/$source\"" | head -1)
    if [[ -n $unit ]]; then
      units+=("\\A${unit//[^[:alnum:]\/_]/.}\\Z")
    elif grep -q '#include <torch/' "$source"; then
      echo "clang-tidy skips $source, as build/ lacks the libtorch for it"
    elif [[ $source == python/* ]]; then
      echo "clang-tidy skips $source, as build/ is configured without FP8OPT_PYTHON"
    else
      echo "clang-tidy cannot check $source, which build/ does not compile"
      status=1
    fi
  done
  ((${#units[@]} > 0)) || return $status
  # Assertions are linted too. Clang's own omp.h conflicts with its other versions, so GCC's stands in.
  "run-${clang_tidy##*/}" -clang-tidy-binary "$clang_tidy" -p build -quiet \
    -extra-arg={-w,-UNDEBUG,"-idirafter$(g++ -print-file-name=include)"} "${units[@]}" |
    sed '/^\[/d; /^$/d' || status=1  # drops the line of progress for each file
  return $status
}

failed=()
check() {
  local name=$1
  shift
  "$@" || failed+=("$name")
}

if ((${#formatted[@]} > 0)); then
  clang_format=$(first_program clang-format-14 clang-format)
  check clang-format "$clang_format" --dry-run --Werror "${formatted[@]}"
fi

if ((${#scripts[@]} > 0)); then
  check shellcheck shellcheck "${scripts[@]}"
fi

if ((${#python[@]} > 0)); then
  venv=build-lint/venv
  if ! cmp -s tools/dev/lint-requirements.txt $venv/requirements.txt; then
    echo "Installing ruff and mypy into $venv"
    python3 -m venv $venv
    $venv/bin/pip install --quiet --no-compile --disable-pip-version-check -r tools/dev/lint-requirements.txt
    cp tools/dev/lint-requirements.txt $venv/requirements.txt
  fi
  check ruff $venv/bin/ruff check --quiet "${python[@]}"
  check "ruff format" $venv/bin/ruff format --quiet --diff "${python[@]}"
  mapfile -t typed < <(printf '%s\n' "${python[@]}" | grep -v '^tests/')
  if ((${#typed[@]} > 0)); then check mypy $venv/bin/mypy --no-error-summary "${typed[@]}"; fi
fi

if ((${#sources[@]} > 0)); then
  check clang-tidy tidy "${sources[@]}"
fi

if ((${#failed[@]} > 0)); then
  echo "Lint failed: ${failed[*]}" >&2
  exit 1
fi
