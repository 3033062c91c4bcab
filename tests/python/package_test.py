import importlib.metadata
import re
import subprocess
import sys
from pathlib import Path

import fp8opt

STEP_AND_LIST_LIBRARIES = """
import pathlib, torch
before = pathlib.Path("/proc/self/maps").read_text()
import fp8opt.torch
torch.set_num_threads(2)
weight = torch.ones(1 << 20, requires_grad=True)
weight.grad = torch.ones_like(weight)
fp8opt.torch.AdamW([weight]).step()
after = pathlib.Path("/proc/self/maps").read_text()
print(before, "after", after, fp8opt.torch._binding.pytorchs_threads() != 0)
"""


def output_of(*command):
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def test_the_step_borrows_pytorchs_openmp_and_loads_no_other():
    output = output_of(sys.executable, "-c", STEP_AND_LIST_LIBRARIES)
    before, after = (set(re.findall(r"\S*/lib[gi]?omp\S*", maps)) for maps in output.split("\n after "))
    assert before == after != set()
    assert output.split()[-1] == "True"


def test_the_command_is_installed_and_needs_no_pytorch():
    version = importlib.metadata.version("fp8opt")
    (script,) = (file for file in importlib.metadata.files("fp8opt") if file.parts[-2:] == ("bin", "fp8opt"))
    assert (
        output_of(script.locate(), "--version") == f"fp8opt {version}\n" == f"fp8opt {fp8opt.__version__}\n"
    )
    assert (
        output_of(sys.executable, "-c", "import sys, fp8opt.__main__; print('torch' in sys.modules)")
        == "False\n"
    )


def test_it_is_typed():
    assert {"py.typed", "_native.pyi"} <= {file.name for file in Path(fp8opt.__file__).parent.iterdir()}
