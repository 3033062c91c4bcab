name: CI

on: [push, pull_request]

permissions:
  contents: read

jobs:
  ci:
    runs-on: ubuntu-24.04
    container: nvidia/cuda:13.0.0-devel-ubuntu24.04  # for nvcc, cuBLASLt and NCCL; it needs no GPU
    timeout-minutes: 40
    steps:
      - run: apt-get update && apt-get install -y git bzip2 && git config --global safe.directory '*'
      - uses: mamba-org/setup-micromamba@v2  # which installs libtorch
      - uses: actions/checkout@v4
      - run: .ci/run
