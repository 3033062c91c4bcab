#!/usr/bin/env python3
"""Reports registers, access widths and instructions per element of the two passes' sm_90 machine code.

Needs nvcc and cuobjdump with nvdisasm (conda-forge: cuda-cuobjdump, cuda-nvdisasm). Nothing runs on a GPU.
"""

import re
import shutil
import subprocess
import sys
import tempfile
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from check_ptx import ROOT, nvcc_command

INSTRUCTION_BYTES = 16
GOAL = 90  # instructions per element, in the update
LONGEST_STRAIGHT_LOOP = 4000  # instructions; the general loop has far more, and too many paths

Traffic = tuple[int, int]  # bytes loaded and stored


@dataclass(frozen=True)
class Pass:
    source: str
    kernel: str
    elements: int  # of one thread in one round of a loop
    loops: dict[Traffic, str]  # by the bytes that a thread loads and stores in a round


def adamw_bytes(state: int, scales: int, weight: int = 0) -> Traffic:
    """For 16 elements with 16-bit gradients. A weight that is its own master counts as state."""
    return 16 * (2 + state) + scales, 16 * (state + weight) + scales


PASSES = [
    Pass(
        "optimizer/cuda/measure.cu",
        "measure_kernel",
        32,
        {(64, 0): "norm of 16-bit gradients", (128, 0): "norm of fp32 gradients"},
    ),
    Pass(
        "optimizer/cuda/update.cu",
        "update_kernel",
        16,
        {
            adamw_bytes(state=7, scales=2, weight=2): "`fp8` state, bf16 weights",
            adamw_bytes(state=5, scales=3, weight=1): "`fp8` state, E4M3 weights",
            adamw_bytes(state=6, scales=2): "`lean` state, bf16 weights",
            adamw_bytes(state=4, scales=3, weight=1): "`lean` state, E4M3 weights",
            adamw_bytes(state=4, scales=2): "`minimal` state, bf16 weights",
            adamw_bytes(state=3, scales=2): "`minimal` state, E4M3 weights",
        },
    ),
]


@dataclass(frozen=True)
class Instruction:
    opcode: str
    conditional: bool
    target: int | None  # the index that it branches to


def parse(listing: str) -> list[Instruction]:
    code = []
    for guard, opcode, operands in re.findall(r"/\*[0-9a-f]{4,}\*/\s+(@\S+ )?(\S+)([^;]*);", listing):
        address = re.search(r"0x([0-9a-f]+)\s*$", operands) if opcode.startswith("BRA") else None
        conditional = bool(guard) or (address is not None and "," in operands)
        code.append(
            Instruction(opcode, conditional, int(address[1], 16) // INSTRUCTION_BYTES if address else None)
        )
    return code


def width_of(instruction: Instruction, kind: str) -> int:
    """In bytes, or 0 if it is no access of this kind."""
    if not instruction.opcode.startswith(kind):
        return 0
    bits = re.search(r"\.[US]?(8|16|64|128)\b", instruction.opcode)
    return int(bits[1]) // 8 if bits else 4


def cost(path: list[Instruction]) -> tuple[int, int]:
    """A path that skips a store to shared memory leaves work undone."""
    return -sum(each.opcode.startswith("STS") for each in path), len(path)


def usual_paths(code: list[Instruction], head: int, tail: int) -> dict[Traffic, list[Instruction]]:
    """The shortest ways through a loop that call nothing, by the bytes that they load and store.

    They pass by the slow paths of division, roots and non-finite values.
    """
    ways: dict[int, dict[Traffic, list[Instruction]]] = {head: {(0, 0): []}}
    for index in range(head, tail):
        instruction = code[index]
        arrived = ways.pop(index, {})
        if instruction.opcode.startswith("CALL") and not instruction.conditional:
            continue
        if width_of(instruction, "LDG") in (2, 4):  # an element by itself, or a field of the plan
            continue
        leaves = instruction.target is not None or instruction.opcode.startswith(("EXIT", "RET", "BRX"))
        for successor in (instruction.target, index + 1 if instruction.conditional or not leaves else None):
            if successor is None or successor <= index:
                continue
            best = ways.setdefault(successor, {})
            for (loaded, stored), path in arrived.items():
                traffic = loaded + width_of(instruction, "LDG"), stored + width_of(instruction, "STG")
                offer = [*path, instruction]
                best[traffic] = min(offer, best.get(traffic, offer), key=cost)
    return ways.get(tail, {})


def describe(path: list[Instruction], kind: str) -> str:
    counts = Counter(width for instruction in path if (width := width_of(instruction, kind)))
    return ", ".join(f"{counts[width]} x {width} B" for width in sorted(counts, reverse=True)) or "none"


def section(cubin: Path, option: str, kernel: str) -> str:
    output = subprocess.run(["cuobjdump", option, cubin], check=True, capture_output=True, text=True).stdout
    return next(part for part in output.split("Function ")[1:] if kernel in part.splitlines()[0])


def report(each: Pass, cubin: Path) -> bool:
    subprocess.run([*nvcc_command(90), "-cubin", ROOT / each.source, "-o", cubin], check=True)
    registers = re.findall(r"REG:(\d+)", section(cubin, "-res-usage", each.kernel))[0]
    code = parse(section(cubin, "-sass", each.kernel))
    paths: dict[str, list[Instruction]] = {}
    for tail, instruction in enumerate(code):
        if instruction.target is None or not 0 < tail - instruction.target < LONGEST_STRAIGHT_LOOP:
            continue
        for traffic, path in usual_paths(code, instruction.target, tail).items():
            if name := each.loops.get(traffic):
                # A loop around the one that is wanted makes the same accesses, but is longer.
                paths[name] = min(path, paths.get(name, path), key=len)
    for name in each.loops.values():
        if name not in paths:
            print(f"sass_report.py: found no loop for: {name}", file=sys.stderr)
            return False
        path = paths[name]
        loads, stores = describe(path, "LDG"), describe(path, "STG")
        instructions = len(path) / each.elements
        print(f"| {name} | {registers} | {each.elements} | {loads} | {stores} | {instructions:.1f} |")
    return all(len(path) <= GOAL * each.elements for path in paths.values())


def main() -> int:
    if missing := [program for program in ("nvcc", "cuobjdump", "nvdisasm") if not shutil.which(program)]:
        print(f"sass_report.py: not on the PATH: {', '.join(missing)}", file=sys.stderr)
        return 2
    print("| Loop | Registers | Elements per thread | Loads | Stores | Instructions per element |")
    print("|---|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        results = [report(each, Path(folder) / "pass.cubin") for each in PASSES]
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
