#!/usr/bin/env python3
"""Checks that each folder includes only its own headers and those of the folders above it."""

import re
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
FOLDERS = [
    "include",
    "tensor",
    "comm",
    "checkpoint",
    "optimizer",
    "runtime",
    "layers",
    "tools",
    "examples",
    "tests",
]
SOURCES = {".h", ".c", ".cpp", ".cu"}

# Under nvcc a user's rule is compiled into the update kernel.
ALLOWED = {("include/fp8opt/rule.h", "include/fp8opt/detail/optimizer/cuda/update.h")}


def violations(path: str, text: str) -> list[str]:
    folder = path.split("/")[0]
    # The examples are a user's programs.
    usable = ["include", folder] if folder == "examples" else FOLDERS[: FOLDERS.index(folder) + 1]
    forbidden = {*FOLDERS, ".."}.difference(usable)
    headers = re.findall(r'^\s*#\s*include ["<]([^">]+)', text, re.MULTILINE)
    return [
        f"{path} includes {header}"
        for header in headers
        if header.split("/")[0] in forbidden and (path, header) not in ALLOWED
    ]


def main() -> int:
    assert violations("tensor/a.h", '#include "runtime/runtime.h"\n#include "tensor/b.h"') == [
        "tensor/a.h includes runtime/runtime.h"
    ]
    paths = [path for folder in FOLDERS for path in (ROOT / folder).rglob("*") if path.suffix in SOURCES]
    found = [each for path in paths for each in violations(str(path.relative_to(ROOT)), path.read_text())]
    print(*found, f"{len(found)} violations in {len(paths)} files", sep="\n")
    return 1 if found or not paths else 0


if __name__ == "__main__":
    sys.exit(main())
