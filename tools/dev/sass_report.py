#!/usr/bin/env python3
"""Reports on the sm_90 machine code of the two passes, and exits with 1 if the update exceeds a limit.

The table gives the instructions per element on a thread's way through a whole chunk, without the slow paths
for extreme or non-finite values. They are counts, not timings. The update fails with too many of them, with a
store that leaves a sector partly written, with a spill, or with a branch for each root or division.

Needs nvcc and cuobjdump with nvdisasm (conda-forge: cuda-cuobjdump, cuda-nvdisasm). Nothing runs on a GPU.
"""

import argparse
import itertools
import re
import shutil
import subprocess
import sys
import tempfile
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from check_ptx import ROOT, nvcc_command
from sass_code import Code, Warp, longest_way, parse, usual_rounds

MOST_INSTRUCTIONS = 90  # per element
FEWEST_ESTIMATES = 8  # of roots and quotients between two branches
LONGEST_STRAIGHT_LOOP = 4000  # instructions; the general loop has far more, and too many paths
NORM_ELEMENTS = 32  # of one thread in one round

# The formats of each width that a straight loop takes. The worse of two is reported.
GRADIENTS = {"bf16 or FP16": (2, 2), "fp32": (4, 1), "FP8": (1, 2)}


@dataclass(frozen=True)
class Traffic:
    """What tells the loops apart, with bytes for each element."""

    loaded: int  # without the gradient
    scales: int  # for each block
    stored: tuple[int, ...]  # for each array, from the widest


# A weight that is its own master is loaded too.
ADAMW = {
    ("fp32", "bf16"): Traffic(12, 0, (4, 4, 4, 2)),
    ("fp32", "E4M3"): Traffic(12, 0, (4, 4, 4, 1)),
    ("fp32", "fp32"): Traffic(12, 0, (4, 4, 4)),
    ("fp8", "bf16"): Traffic(7, 2, (4, 2, 2, 1)),
    ("fp8", "E4M3"): Traffic(5, 3, (2, 2, 1, 1)),
    ("fp8", "fp32"): Traffic(7, 2, (4, 2, 1)),
    ("lean", "bf16"): Traffic(6, 2, (2, 2, 1, 1)),
    ("lean", "E4M3"): Traffic(4, 3, (2, 1, 1, 1)),
    ("minimal", "bf16"): Traffic(4, 2, (2, 1, 1)),
    ("minimal", "E4M3"): Traffic(3, 2, (1, 1, 1)),
    ("compact", "bf16"): Traffic(5, 2, (2, 2, 1)),
    ("compact", "E4M3"): Traffic(4, 3, (2, 2, 1)),
    ("compact", "fp32"): Traffic(6, 2, (4, 2)),
}

# Lion's loops, and those of SGD with momentum, in the fp8 state.
MOMENTUM = {
    "bf16": Traffic(5, 1, (4, 2, 1)),
    "E4M3": Traffic(3, 2, (2, 1, 1)),
    "fp32": Traffic(5, 1, (4, 1)),
}


def tuned(name: str) -> int:
    tuning = (ROOT / "include/fp8opt/detail/optimizer/cuda/tuning.h").read_text()
    return int(re.findall(rf"#define FP8OPT_TUNE_{name} (\d+)", tuning)[0])


HELD = tuned("ELEMENTS")
ROUNDS = tuned("CHUNK") // (tuned("THREADS") * HELD)


@dataclass(frozen=True)
class Kernel:
    code: Code
    registers: int
    stack_bytes: int


def read_kernel(cubin: Path, name: str) -> Kernel:
    def section(option: str) -> str:
        listing = subprocess.run(["cuobjdump", option, cubin], check=True, capture_output=True, text=True)
        return next(part for part in listing.stdout.split("Function ")[1:] if name in part.splitlines()[0])

    registers, stack = re.findall(r"REG:(\d+) STACK:(\d+)", section("-res-usage"))[0]
    return Kernel(parse(section("-sass")), int(registers), int(stack))


def compile_kernel(source: str, name: str) -> Kernel:
    with tempfile.TemporaryDirectory() as folder:
        cubin = Path(folder) / "pass.cubin"
        subprocess.run([*nvcc_command(90), "-cubin", ROOT / source, "-o", cubin], check=True)
        return read_kernel(cubin, name)


@dataclass(frozen=True)
class Chunk:
    """A thread's way through a whole chunk."""

    head: int  # of its loop
    traffic: Traffic
    gradient_bytes: int
    instructions: float  # per element
    outside: float  # of those, before and after the loop
    partial_stores: int
    fewest_estimates: int


def widths(way: Code, kind: str) -> list[int]:
    return [width for each in way if (width := each.width(kind))]


def fewest_estimates(way: Code) -> int:
    between_branches = itertools.groupby(way, lambda each: each.target is None)
    counts = [sum(each.opcode.startswith("MUFU") for each in part) for _, part in between_branches]
    return min(filter(None, counts), default=HELD)


def chunks_of(code: Code) -> Iterator[Chunk]:
    last_exit = max(index for index, each in enumerate(code) if each.opcode == "EXIT")
    rounds = [each for each in usual_rounds(code, LONGEST_STRAIGHT_LOOP) if widths(each.way, "STG")]
    for each in rounds:
        loads = widths(each.way, "LDG")
        # The narrowest gradient has one byte.
        loaded = min(sum(widths(other.way, "LDG")) for other in rounds if other.head == each.head) // HELD - 1
        before, after = longest_way(code, 0, each.head), longest_way(code, each.tail + 1, last_exit)
        warp = Warp()
        stores = [list(warp.stores(part)) for part in (before, each.way, after)]
        by_array: Counter[int] = Counter()
        for store in stores[1]:
            by_array[store.array] += store.width
        stored = tuple(sorted((size // HELD for size in by_array.values()), reverse=True))
        outside = (len(before) + len(after) + 1) / (ROUNDS * HELD)
        yield Chunk(
            each.head,
            Traffic(loaded, loads.count(1), stored),
            sum(loads) // HELD - loaded,
            len(each.way) / HELD + outside,
            outside,
            sum(not store.fills_its_sectors() for part in stores for store in part),
            fewest_estimates(each.way),
        )


def report_row(label: str, traffic: Traffic, loops: int, chunks: list[Chunk]) -> Iterator[str]:
    """Prints a row of the table, and yields its misses."""
    cells, found = [], []
    for gradient, (width, formats) in GRADIENTS.items():
        own = [chunk for chunk in chunks if (chunk.traffic, chunk.gradient_bytes) == (traffic, width)]
        ways = Counter(chunk.head for chunk in own)
        if len(ways) != loops or min(ways.values()) < formats:
            yield f"{label}: found no straight loop for each of the {gradient} gradients"
            return
        worst = max(chunk.instructions for chunk in own)
        if worst > MOST_INSTRUCTIONS:
            yield f"{label}: {worst:.1f} instructions per element with {gradient} gradients"
        cells.append(f"{worst:.1f}")
        found += own
    partial = max(chunk.partial_stores for chunk in found)
    if partial:
        yield f"{label}: {partial} stores leave sectors partly written"
    if (estimates := min(chunk.fewest_estimates for chunk in found)) < FEWEST_ESTIMATES:
        yield f"{label}: a branch for {estimates} roots or divisions"
    outside = max(chunk.outside for chunk in found)
    print(f"| {label} | {' | '.join(cells)} | {outside:.1f} | {'partial' if partial else 'whole'} |")


def report_update(kernel: Kernel) -> Iterator[str]:
    chunks = list(chunks_of(kernel.code))
    print(f"| Rule | State | Weights | {' | '.join(GRADIENTS)} | Outside the loop | Sectors |")
    print("|---|---|---|--:|--:|--:|--:|---|")
    for (state, weight), traffic in ADAMW.items():
        yield from report_row(f"AdamW | `{state}` | {weight}", traffic, 1, chunks)
    for weight, traffic in MOMENTUM.items():
        yield from report_row(f"Lion or SGD | `fp8` | {weight}", traffic, 2, chunks)
    print(
        f"\nThe update has {len(kernel.code)} instructions, {kernel.registers} registers "
        f"and {kernel.stack_bytes} bytes of local memory."
    )
    if kernel.stack_bytes:
        yield "the update spills"


def report_norm(kernel: Kernel) -> Iterator[str]:
    ways = [each.way for each in usual_rounds(kernel.code, LONGEST_STRAIGHT_LOOP)]
    print(f"The norm has {kernel.registers} registers. Instructions per element in its shortest loops:")
    for gradient, (width, _) in GRADIENTS.items():
        own = [way for way in ways if sum(widths(way, "LDG")) == NORM_ELEMENTS * width]
        if own:
            print(f"  {min(map(len, own)) / NORM_ELEMENTS:.1f} for {gradient} gradients")
        else:
            yield f"found no loop for the norm of {gradient} gradients"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("cubin", type=Path, nargs="?", help="a compiled update.cu, to report on alone")
    cubin = parser.parse_args().cubin
    if missing := [program for program in ("nvcc", "cuobjdump", "nvdisasm") if not shutil.which(program)]:
        parser.error(f"not on the PATH: {', '.join(missing)}")
    if cubin:
        misses = list(report_update(read_kernel(cubin, "update_kernel")))
    else:
        misses = list(report_update(compile_kernel("optimizer/cuda/update.cu", "update_kernel")))
        misses += report_norm(compile_kernel("optimizer/cuda/measure.cu", "measure_kernel"))
    for miss in misses:
        print(f"sass_report.py: {miss.replace(' |', ',')}", file=sys.stderr)
    return 1 if misses else 0


if __name__ == "__main__":
    sys.exit(main())
