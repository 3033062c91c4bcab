#!/usr/bin/env python3
"""Draws the README's picture from the tables of performance and accuracy in docs/. Needs matplotlib."""

import re
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.figure import Figure

DOCS = Path(__file__).resolve().parents[2] / "docs"

# The column of the accuracy table for each row of the rivals' table. The others have fp32 state.
ERROR_COLUMNS = {
    "fp8opt": "`compact`",
    "bitsandbytes": "bitsandbytes",
    "torchao": "torchao",
    "FlashOptim": "FlashOptim",
}


def table(page: str, first_heading: str) -> list[dict[str, str]]:
    text = (DOCS / page).read_text()
    lines = text[text.index(f"| {first_heading} |") :].split("\n\n")[0].splitlines()
    headings, _, *rows = ([cell.strip() for cell in line.strip("|").split("|")] for line in lines)
    return [dict(zip(headings, row, strict=True)) for row in rows]


def draw(axes: Any, title: str, values: list[float | None], absent: str, log_from: float = 0) -> None:
    colours = ["tab:blue", *["tab:gray"] * (len(values) - 1)]
    widths = [log_from if value is None else value for value in values]
    bars = axes.barh(range(len(values)), widths, color=colours)
    axes.bar_label(bars, [absent if value is None else f"{value:g}" for value in values], padding=3)
    if log_from:
        axes.set(xscale="log", xlim=(log_from, 6 * max(widths)))
    else:
        axes.set(xlim=(0, 1.2 * max(widths)))
    axes.set_title(title, loc="left", fontsize=9)
    axes.xaxis.set_visible(False)
    axes.tick_params(left=False)
    axes.spines[["top", "right", "bottom"]].set_visible(False)


def main() -> None:
    rivals = table("performance.md", "Optimizer")
    streams = table("accuracy.md", "Gradients")
    names = [re.split(r"[ ,]", row["Optimizer"])[0] for row in rivals]
    columns = [ERROR_COLUMNS.get(name) for name in names]
    times = [row["Time over ours"] for row in rivals]

    matplotlib.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "fp8opt", "font.size": 9})
    page = Figure(figsize=(9, 2.3), layout="constrained")
    panels = page.subplots(1, 4, sharey=True)
    draw(panels[0], "Bytes for each weight\n", [float(row["Bytes"]) for row in rivals], "")
    timed = [float(time) if time[0].isdigit() else None for time in times]
    draw(panels[1], "Time of a step on a CPU\n(fp8opt is 1; log scale)", timed, "needs a GPU", 0.5)
    errors = [[float(row[column]) for row in streams] if column else None for column in columns]
    dense = [None if each is None else each[0] for each in errors]
    worst = [None if each is None else max(each) for each in errors]
    draw(panels[2], "Error on easy gradients\n(log scale)", dense, "fp32 state", 0.004)
    draw(panels[3], "Error on the hardest\n(log scale)", worst, "fp32 state", 0.004)
    panels[2].set_xlim(panels[3].get_xlim())
    panels[0].set_yticks(range(len(names)), names)
    panels[0].invert_yaxis()
    page.savefig(DOCS / "plots/rivals.svg", metadata={"Date": None})


if __name__ == "__main__":
    main()
