#!/usr/bin/env bash
# Does each step named for the Python package. PYTHON names the interpreter, which needs PyTorch for the last two.
#   tools       installs what builds a wheel into build-python/
#   wheel       builds one that holds its own dependencies into build-wheel/dist/; CUDAARCHS may choose one GPU
#   test        installs that wheel and the tests' packages, and runs the tests
#   reference   installs that wheel, and generates build-reference/python/ from its docstrings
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

install_wheel() {
  if ! "$venv/bin/python" -c 'import torch' 2>/dev/null; then
    echo "This needs PyTorch. Remove $venv, and set PYTHON to an interpreter that has it." >&2
    return 1
  fi
  pip install --force-reinstall --no-deps build-wheel/dist/*.whl
}

reference() {
  install_wheel
  pip install 'pdoc>=15,<17'
  rm -rf build-reference/python
  "$venv/bin/python" -m pdoc --output-directory build-reference/python fp8opt{,.torch,.tensorboard}
  echo "Wrote build-reference/python/index.html"
}

test() {
  install_wheel
  pip install --requirement tests/python/requirements.txt
  OMP_WAIT_POLICY=passive "$venv/bin/python" -m pytest --quiet -p no:cacheprovider
}

for step in "${@:-none}"; do
  case $step in
    tools | wheel | test | reference) "$step" ;;
    *)
      echo "usage: $0 tools|wheel|test|reference..." >&2
      exit 2
      ;;
  esac
done
