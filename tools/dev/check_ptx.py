#!/usr/bin/env python3
"""Checks in the compiled kernels what the emulation cannot see.

No float operation may be approximate, flush to zero, or be open to contraction into an FMA, and the kernels
that pass over tensors may not spill registers or use local memory. Exits with 1 if one does.
"""

import argparse
import os
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]

LIBRARY_FLAGS = (f"--options-file={ROOT}/cmake/nvcc_options.txt",)

# Compiled as the most careless of users would.
USER_RULE = ROOT / "tests/cuda/user_rules.cu"
USER_FLAGS = ["-std=c++17", "--use_fast_math"]

# They run on a few threads, so a stack frame costs them nothing.
SMALL_KERNELS = re.compile(
    "(decide|decide_tensor|close_released_step|prepare|prepare_parts|settle|scale_task|matrix_scale)_kernel"
)

# The first step of a quick root or division (quick_math.h), whose last step rounds correctly.
REFINED_ESTIMATE = re.compile(r"\b(rcp|rsqrt)\.approx\.ftz\.f32 [^;]*; // refined")

FORBIDDEN = {
    "approximate": re.compile(r"\.(approx|full)\b"),
    "flushes to zero": re.compile(r"\.ftz\b"),
    "contractible": re.compile(r"^(add|sub|mul|mad)(\.ftz|\.sat)*\.b?f(16|32|64)"),
}


def nvcc_command(architecture: int, flags: Sequence[str] = LIBRARY_FLAGS) -> list[str]:
    return ["nvcc", f"-arch=sm_{architecture}", f"-I{ROOT}", f"-I{ROOT / 'include'}", *flags]


def float_faults(ptx: str) -> list[str]:
    ptx = REFINED_ESTIMATE.sub("", ptx)
    opcodes = sorted(set(re.findall(r"\b[a-z][a-z0-9]*(?:\.\w+)+", ptx)))
    return [
        f"{opcode}: {why}" for opcode in opcodes for why, form in FORBIDDEN.items() if form.search(opcode)
    ]


def memory_faults(ptxas_log: str) -> list[str]:
    frames = re.findall(
        r"Function properties for (\S+)\s+(\d+) bytes stack frame, (\d+) bytes spill", ptxas_log
    )
    if "entry function" in ptxas_log and not frames:
        return ["cannot read the report of ptxas"]
    return [
        f"{name}: {frame} bytes of local memory, {spilled} bytes spilled"
        for name, frame, spilled in frames
        if (int(frame) or int(spilled)) and not SMALL_KERNELS.search(name)
    ]


def check(source: Path, architecture: int) -> list[str]:
    with tempfile.TemporaryDirectory() as folder:
        nvcc = nvcc_command(architecture, USER_FLAGS if source == USER_RULE else LIBRARY_FLAGS)
        command = [*nvcc, "-cubin", "-Xptxas=-v", "--keep", str(source)]
        result = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)
        if result.returncode != 0:
            faults = [result.stderr]
        else:
            faults = float_faults(next(Path(folder).glob("*.ptx")).read_text()) + memory_faults(result.stderr)
    return [f"{source}, sm_{architecture}: {fault}" for fault in faults]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "sources", type=Path, nargs="*", help="default: the library's kernels and a user's rule"
    )
    parser.add_argument("--arch", type=int, action="append", help="default: 80 (FP8 in software) and 90")
    options = parser.parse_args()
    if not shutil.which("nvcc"):
        parser.error("nvcc is not on the PATH")

    library = [path for folder in ("tensor", "comm", "optimizer") for path in (ROOT / folder).rglob("*.cu")]
    own_kernels = [path for path in library if "<thrust/" not in path.read_text()]
    sources = [path.resolve() for path in options.sources] or [*sorted(own_kernels), USER_RULE]
    jobs = [(source, architecture) for source in sources for architecture in options.arch or [80, 90]]
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        faults = [fault for found in pool.map(lambda job: check(*job), jobs) for fault in found]
    print("\n".join(faults) or f"check_ptx.py: {len(jobs)} compilations are clean")
    return 1 if faults else 0


if __name__ == "__main__":
    sys.exit(main())
