#!/usr/bin/env python3
"""Runs clang-tidy on batches of sources in parallel, with the flags of the release build."""

import argparse
import json
import os
import re
import shlex
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from batches import make_batches

ROOT = Path(__file__).resolve().parents[2]
# Assertions are linted too. GoogleTest finds threads by itself, and its flag would split batches.
NEEDLESS_FLAGS = ("-DNDEBUG", "-DGTEST_HAS_PTHREAD=1")


def preprocessor_flags(command: str) -> list[str]:
    """The part of a GCC or nvcc command that says what the source means."""
    flags = []
    words = iter(shlex.split(command))
    for word in words:
        if word == "-isystem":
            flags += [word, next(words)]
        elif word.startswith(("-I", "-D", "-m")) and word not in NEEDLESS_FLAGS:
            flags.append(word)
    return flags


def sources_in(unit: Path) -> list[Path]:
    if unit.parent.name != "Unity":
        return [unit]
    return [Path(name) for name in re.findall(r'#include "(.*)"', unit.read_text())]


def read_flags() -> dict[Path, list[str]]:
    entries = json.loads((ROOT / "build/compile_commands.json").read_text())
    return {
        source.resolve(): preprocessor_flags(entry["command"])
        for entry in entries
        for source in sources_in(Path(entry["file"]))
    }


def common_flags() -> list[str]:
    # Clang's own omp.h comes in a package that conflicts with its other versions, so GCC's stands in.
    gcc_headers = subprocess.check_output(["g++", "-print-file-name=include"], text=True).strip()
    return ["-std=c++20", "-fopenmp", f"-I{ROOT}", f"-I{ROOT}/include", "-idirafter", gcc_headers, "-w"]


class Linter:
    def __init__(self, clang_tidy: str) -> None:
        self.clang_tidy = clang_tidy
        self.flags = read_flags()
        self.common_flags = common_flags()
        # This program is built outside the project, and needs MPI's headers.
        launcher = ROOT / "examples/train_gpt/launch_mpi.cpp"
        self.flags[ROOT / "tests/package/consumer/extras.cpp"] = self.flags.get(launcher, [])

    def lacks_libtorch(self, source: Path) -> bool:
        return source not in self.flags and "#include <torch/" in source.read_text()

    def batches(self, sources: list[Path]) -> list[list[Path]]:
        """Of sources with the same flags, the largest first."""
        by_flags: dict[tuple[str, ...], list[Path]] = {}
        for source in sources:
            by_flags.setdefault(tuple(self.flags.get(source, [])), []).append(source)
        batches = [batch for alike in by_flags.values() for batch in make_batches(alike, will_link=False)]
        return sorted(batches, key=len, reverse=True)

    def findings(self, batch: list[Path]) -> str:
        first, *others = batch
        with tempfile.NamedTemporaryFile("w", suffix=".cpp") as prelude:
            # Each may have a main() of its own.
            for index, other in enumerate(others):
                print(f'#define main main_{index}\n#include "{other}"\n#undef main', file=prelude, flush=True)
            flags = [*self.common_flags, *self.flags.get(first, []), "-include", prelude.name]
            command = [self.clang_tidy, "--quiet", str(first), "--", *flags]
            result = subprocess.run(command, capture_output=True, text=True, check=False)
        return "" if result.returncode == 0 else f"{result.stdout}{result.stderr}\n"

    def is_clean(self, batch: list[Path]) -> bool:
        findings = self.findings(batch)
        if len(batch) > 1 and "clang-diagnostic-error" in findings:
            print(f"clang-tidy cannot compile the batch of {batch[0]}, so it takes each file alone")
            findings = "".join(self.findings([source]) for source in batch)
        print(findings, end="", flush=True)
        return not findings


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--clang-tidy", default="clang-tidy")
    parser.add_argument("sources", nargs="+", type=Path)
    args = parser.parse_args()

    linter = Linter(args.clang_tidy)
    sources = [source.resolve() for source in args.sources]
    for source in [source for source in sources if linter.lacks_libtorch(source)]:
        print(f"clang-tidy skips {source}, as the build has no libtorch")
        sources.remove(source)
    batches = linter.batches(sources)
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        clean = list(pool.map(linter.is_clean, batches))
    return 0 if all(clean) else 1


if __name__ == "__main__":
    sys.exit(main())
