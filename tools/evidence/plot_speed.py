#!/usr/bin/env python3
"""Draws the README's plot from the table of rivals in docs/performance.md."""

import re
from pathlib import Path

from charts import figure

DOCS = Path(__file__).resolve().parents[2] / "docs"


def main() -> None:
    table = (DOCS / "performance.md").read_text().split("| Rival |")[1].split("\n\n")[0]
    rows = re.findall(r"^\| (.+?) \| `\w+` \| [\d.,]+ \| [\d.]+ \| ([\d.]+) ", table, re.MULTILINE)
    names = ["fp8opt", *(name for name, _ in rows)]
    ratios = [1, *(float(ratio) for _, ratio in rows)]
    with figure(
        DOCS / "plots/speed.svg", "Time of a whole step on GPT-2 124M, two CPU cores", height=2.6
    ) as axes:
        bars = axes.barh(names, ratios, color=["tab:blue", *["tab:gray"] * len(rows)])
        axes.bar_label(bars, [f" {ratio:g}×" for ratio in ratios])
        axes.invert_yaxis()
        axes.set(xscale="log", xlim=(0.5, None), xlabel="relative to fp8opt, on a logarithmic scale")


if __name__ == "__main__":
    main()
