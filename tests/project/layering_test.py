#!/usr/bin/env python3
"""Checks that each folder includes only its own headers and those of the folders listed before it."""

import re
import sys
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

ROOT = Path(__file__).resolve().parents[2]
SOURCES = {".h", ".c", ".cpp", ".cu", ".py", ".sh"}

# A name that ends in /** stands for everything below it too.
FOLDERS = [
    "include",
    "base",
    *("tensor", "tensor/cpu", "tensor/cuda"),
    *("comm", "comm/layout", "comm/reduce", "comm/reduce/cuda", "comm/replicas", "comm/mpi", "comm/nccl"),
    *("checkpoint", "checkpoint/format", "checkpoint/io", "checkpoint/reshard"),
    *("optimizer", "optimizer/cpu", "optimizer/cuda", "optimizer/muon"),
    *("runtime/recipes", "runtime/config/document", "runtime/config", "runtime/config/sections"),
    *("runtime/throughput", "runtime/parameters", "runtime/ranks", "runtime/state", "runtime/muon"),
    *("runtime/step", "runtime/resume", "runtime/convert", "runtime"),
    *("layers", "layers/cuda"),
    *("tools", "tools/bench", "tools/bench/gpu"),
    *("tools/cli", "tools/cli/bench", "tools/cli/models", "tools/cli/config"),
    *("tools/cli/plan", "tools/cli/checkpoints"),
    *("tools/cli/history", "tools/cli/doctor", "tools/cli/quantize"),
    "python/**",
    *("tools/evidence/**", "tools/dev/**"),
    "examples/**",
    "tests/**",
]
TOP_LEVEL = {folder.split("/")[0] for folder in FOLDERS}
PUBLIC = {"include/fp8opt", "include/fp8opt/detail", "include/fp8opt/detail/torch"}

# Under nvcc a user's rule is compiled into the update kernel.
ALLOWED = {("include/fp8opt/rule.h", "include/fp8opt/detail/optimizer/cuda/update.h")}


def folder_of(path: str) -> str | None:
    """Its entry in FOLDERS. The installed headers of a layer count as part of that layer."""
    folder = str(PurePosixPath(path).parent)
    if folder in PUBLIC:
        return "include"
    folder = re.sub(r"^include/fp8opt/detail/(?=(base|tensor|optimizer)(/|$))", "", folder)
    trees = (tree for tree in FOLDERS if tree.endswith("/**") and path.startswith(tree.removesuffix("**")))
    return folder if folder in FOLDERS else next(trees, None)


def may_include(path: str, header: str) -> bool:
    own, other = folder_of(path), folder_of(header)
    if (path, header) in ALLOWED:
        return True
    if own is None or other is None or (path.startswith("include/") and not header.startswith("include/")):
        return False
    if own == "examples/**":  # they are a user's programs
        return other in ("include", own)
    return FOLDERS.index(other) <= FOLDERS.index(own)


def violations(path: str, text: str) -> list[str]:
    if folder_of(path) is None:
        return [f"{path} is in a folder that {Path(__file__).name} does not list"]
    written = re.findall(r'^\s*#\s*include ["<]([^">]+)', text, re.MULTILINE)
    headers = [f"include/{header}" if header.startswith("fp8opt/") else header for header in written]
    return [
        f"{path} includes {header}"
        for header in headers
        if header.split("/")[0] in {*TOP_LEVEL, ".."} and not may_include(path, header)
    ]


def source_files() -> Iterator[Path]:
    for folder in ROOT.iterdir():
        is_build = folder.name.startswith("build") or (folder / "CMakeCache.txt").exists()
        if folder.is_dir() and not is_build and not folder.name.startswith("."):
            yield from (path for path in folder.rglob("*") if path.suffix in SOURCES)


def check_the_rules() -> None:
    for path, header, is_fine in (
        ("tensor/cpu/a.h", "tensor/b.h", True),
        ("tensor/a.h", "tensor/cpu/b.h", False),
        ("tensor/a.h", "runtime/b.h", False),
        ("tensor/a.h", "../runtime/b.h", False),
        ("tensor/new/a.h", "vector", False),
        ("new/a.h", "vector", False),
        ("tensor/a.h", "fp8opt/detail/tensor/b.h", True),
        ("base/a.h", "fp8opt/detail/tensor/b.h", False),
        ("include/fp8opt/detail/optimizer/a.h", "fp8opt/detail/tensor/cuda/b.h", True),
        ("include/fp8opt/detail/optimizer/a.h", "tensor/b.h", False),
        ("examples/a/a.cpp", "fp8opt/fp8opt.h", True),
        ("examples/a/a.cpp", "base/b.h", False),
    ):
        assert (not violations(path, f'#include "{header}"')) == is_fine, (path, header)


def main() -> int:
    check_the_rules()
    paths = sorted(source_files())
    found = [each for path in paths for each in violations(str(path.relative_to(ROOT)), path.read_text())]
    print(*found, f"{len(found)} violations in {len(paths)} files", sep="\n")
    return 1 if found or not paths else 0


if __name__ == "__main__":
    sys.exit(main())
