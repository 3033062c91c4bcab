#!/usr/bin/env python3
"""usage: docs_code.py cpp|mpi|torch|c OUTPUT. Writes the docs' code of one kind as a source file."""

import re
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md"))]

CPP = '#include "tests/project/docs_prelude.h"\n'
PRELUDES = {
    "cpp": CPP,
    "mpi": CPP,
    "torch": CPP
    + "extern torch::nn::Linear model;\nextern torch::Device device;\ntorch::Tensor next_loss();\n",
    "c": "extern void *g16, *w32;\nextern int training;\n"
    "void fail(const char*);\nvoid check(int);\nvoid forward_and_backward(float);\n",
}


def blocks(language: str) -> list[tuple[Path, int, str]]:
    """Each with its page and its first line's number."""
    found = []
    for page in PAGES:
        text = page.read_text()
        for match in re.finditer(rf"^```{language}\n(.*?)^```", text, re.MULTILINE | re.DOTALL):
            found.append((page, text.count("\n", 0, match.start(1)) + 1, match[1]))
    return found


def source(kind: str) -> str:
    includes, bodies = [], []
    for page, line, code in blocks("c" if kind == "c" else "cpp"):
        needs = next((name for name in ("mpi", "torch", "c") if f"<fp8opt/{name}.h>" in code), "cpp")
        if needs != kind or "int main(" in code:  # tutorial_test.py runs whole programs
            continue
        includes += re.findall(r"^#include.*", code, re.MULTILINE)
        body = re.sub(r"^#include.*", "", code, flags=re.MULTILINE)
        placed = f'#line {line} "{page}"\n{body}'
        defines_type = body.lstrip().startswith(("struct ", "class "))
        bodies.append(placed if defines_type else f"void fragment_{len(bodies)}(void) {{\n{placed}}}")
    assert bodies, f"the docs have no code of the kind {kind}"
    return "\n".join([*includes, PRELUDES[kind], *bodies, ""])


if __name__ == "__main__":
    Path(sys.argv[2]).write_text(source(sys.argv[1]))
