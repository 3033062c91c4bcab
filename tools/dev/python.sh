#!/usr/bin/env bash
# Does each step named for the Python package. PYTHON names the interpreter, which needs PyTorch for the tests.
#   tools   installs what builds a wheel into build-python/
#   wheel   builds one that holds its own dependencies into build-wheel/dist/; CUDAARCHS may choose one GPU
#   test    installs that wheel and the tests' packages, and runs the tests
set -euo pipefail
cd "$(dirname "$0")/../.."

venv=$PWD/build-python
pip() { "$venv/bin/python" -m pip --quiet --disable-pip-version-check "$@"; }

tools() {
  [[ -e $venv/bin/python ]] || "${PYTHON:-python3}" -m venv --system-site-packages "$venv"
  pip install scikit-build-core nanobind auditwheel patchelf
}

wheel() {
  tools
  rm -rf build-wheel/plain build-wheel/dist
  # The folder stays, and lies beside build/, so that ccache has most of the objects.
  pip wheel . --no-deps --no-build-isolation --wheel-dir build-wheel/plain --config-settings build-dir=build-wheel \
    --config-settings "cmake.args=-UCMAKE_CUDA_ARCHITECTURES${CUDAARCHS:+;-DCMAKE_CUDA_ARCHITECTURES=$CUDAARCHS}"
  PATH=$venv/bin:$PATH auditwheel repair --wheel-dir build-wheel/dist build-wheel/plain/*.whl 2>&1 | tail -1
}

test() {
  if ! "$venv/bin/python" -c 'import torch' 2>/dev/null; then
    echo "The tests need PyTorch. Remove $venv, and set PYTHON to an interpreter that has it." >&2
    return 1
  fi
  pip install --requirement tests/python/requirements.txt
  pip install --force-reinstall --no-deps build-wheel/dist/*.whl
  OMP_WAIT_POLICY=passive "$venv/bin/python" -m pytest --quiet -p no:cacheprovider
}

for step in "${@:-none}"; do
  case $step in
    tools | wheel | test) "$step" ;;
    *)
      echo "usage: $0 tools|wheel|test..." >&2
      exit 2
      ;;
  esac
done
