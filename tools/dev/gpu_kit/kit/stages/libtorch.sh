#!/usr/bin/env bash
# Builds and tests the libtorch adapter, against this machine's PyTorch.
# Needs: PyTorch with CUDA.
# Limit: 240 s
# shellcheck source=tools/dev/gpu_kit/kit/common.sh
source "$KIT/common.sh"

torch=$("$PYTHON" -c 'import importlib.util as u; print(u.find_spec("torch").submodule_search_locations[0])' \
  2>/dev/null)
[[ -e $torch/lib/libtorch_cuda.so ]] || leave_out "$PYTHON has no PyTorch with CUDA"
cmake -DTORCH="$torch" "$BUILD" >/dev/null && cmake --build "$BUILD" --target torch_gpu_tests &&
  run_tests 1 "$BUILD/bin/torch_gpu_tests"
