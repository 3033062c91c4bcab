#!/usr/bin/env bash
# Installs the wheel, and tests and times the Python package on this machine's PyTorch.
# Needs: PyTorch with CUDA, in a Python that the wheel supports.
# Limit: 400 s
# shellcheck source=tools/dev/gpu_kit/kit/common.sh
source "$KIT/common.sh"

"$PYTHON" -c 'import torch; assert torch.cuda.is_available()' 2>/dev/null || leave_out "$PYTHON has no PyTorch with CUDA"
"$PYTHON" -m pip install --quiet --no-index --upgrade --find-links "$KIT/python/wheels" --target "$BUILD/python" \
  fp8opt pytest || leave_out "the kit has no wheel that $PYTHON can install"
export PYTHONPATH=$BUILD/python
"$PYTHON" "$KIT/python/python_step.py" --device cuda && "$PYTHON" -m pytest --quiet "$KIT/python/tests"
