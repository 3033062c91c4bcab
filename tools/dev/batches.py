#!/usr/bin/env python3
"""Sorts C++ sources into batches that can be compiled as one, and prints each batch as a line.

Most of a small file's compile time goes to its headers, which a batch reads once. Two files share a batch
only if neither mentions a name that is private to the other. It relies on clang-format's layout, in which
declarations at namespace scope start in the first column.
"""

import re
import sys
from dataclasses import dataclass
from functools import cache
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
BATCH_SIZE = 12

NOT_CODE = re.compile(r'R"(\w*)\(.*?\)\1"|//[^\n]*|"(?:\\.|[^"\\\n])*"|\'(?:\\.|[^\'\\\n])\'', re.DOTALL)
INCLUDE = re.compile(r'^#include (?:"([^"]+)"|<(fp8opt/[^>]+)>)', re.MULTILINE)
UNNAMED_NAMESPACE = re.compile(r"^namespace \{$(.*?)^\}  // namespace$", re.MULTILINE | re.DOTALL)
DECLARATION = re.compile(
    r"^(?:(?:struct|class|enum class|enum)(?: FP8OPT_API)? (\w+)"
    r"|(?!namespace|template)[\w\[][^\n=({]*?[ *&](\w+)(?:[(\[{;]| =))",
    re.MULTILINE,
)
ALIAS = re.compile(r"^using (\w+) = (.*);", re.MULTILINE)
UNQUALIFIED_NAME = re.compile(r"(?<![\w.])(?<!->)(?<!std::)[A-Za-z_]\w*")
# These would reach into the files that follow.
LEAKS = re.compile(r"^(#define|#pragma (?!omp|once)|using namespace|static )|-inl\.h\"", re.MULTILINE)


@dataclass(frozen=True)
class Source:
    path: Path
    private_names: frozenset[str]
    mentioned_names: frozenset[str]
    aliases: frozenset[tuple[str, str]]
    stands_alone: bool

    def fits_with(self, other: "Source") -> bool:
        clashes = self.private_names & other.mentioned_names | other.private_names & self.mentioned_names
        repeated = {name for name, _ in self.aliases & other.aliases}  # which C++ allows
        return not (clashes - repeated or self.stands_alone or other.stands_alone)


def declared_names(text: str) -> set[str]:
    return {type_name or name for type_name, name in DECLARATION.findall(NOT_CODE.sub("", text))}


@cache
def names_from_headers(path: Path) -> frozenset[str]:
    names: set[str] = set()
    for quoted, public in INCLUDE.findall(path.read_text()):
        candidates = (folder / (quoted or public) for folder in (path.parent, ROOT, ROOT / "include"))
        header = next((candidate for candidate in candidates if candidate.is_file()), None)
        if header is not None and header != path:
            names |= declared_names(header.read_text()) | names_from_headers(header)
    return frozenset(names)


def read_source(path: Path, will_link: bool) -> Source:
    text = path.read_text()
    private_names = declared_names("".join(UNNAMED_NAMESPACE.findall(text)))
    mentioned_names = names_from_headers(path).union(UNQUALIFIED_NAME.findall(NOT_CODE.sub("", text)))
    aliases = frozenset(ALIAS.findall(text))
    # A library's main() has to be an object of its own, for a program to replace it.
    stands_alone = LEAKS.search(text) is not None or (will_link and "\nint main(" in text)
    return Source(path, frozenset(private_names), mentioned_names, aliases, stands_alone)


def make_batches(paths: list[Path], will_link: bool = True) -> list[list[Path]]:
    batches: list[list[Source]] = []
    for source in (read_source(path, will_link) for path in paths):
        for batch in batches:
            if len(batch) < BATCH_SIZE and all(map(source.fits_with, batch)):
                batch.append(source)
                break
        else:
            batches.append([source])
    return [[source.path for source in batch] for batch in batches]


if __name__ == "__main__":
    for paths in make_batches([Path(argument) for argument in sys.argv[1:]]):
        print("|".join(map(str, paths)))
