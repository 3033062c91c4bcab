#!/usr/bin/env bash
# Installs conda-forge's PyTorch for the CPU, which includes libtorch, into the folder named.
set -euo pipefail
prefix=${1:?usage: $0 FOLDER}
[[ ! -e $prefix/share/cmake/Torch/TorchConfig.cmake ]] || exit 0

if ! conda=$(command -v micromamba || command -v mamba || command -v conda); then
  echo "Installing libtorch needs micromamba, mamba or conda. Or set TORCH to a libtorch that you have." >&2
  exit 1
fi
echo "Installing PyTorch from conda-forge into $prefix"
"$conda" create --yes --quiet --prefix "$prefix" --override-channels --channel conda-forge \
  python=3.12 pytorch-cpu numpy safetensors >/dev/null
