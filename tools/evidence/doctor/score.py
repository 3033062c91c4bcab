#!/usr/bin/env python3
"""Trains the runs of runs.py, and scores what `fp8opt doctor` says about them.

A run counts as broken only if it died, or ended with a validation loss 5% above that of its healthy twin. It
is then trained again with the settings that doctor advises, which must not make it worse.
"""

import argparse
import hashlib
import json
import re
import subprocess
import sys
from collections import Counter
from pathlib import Path
from typing import Any

from runs import CAUSES, DEVELOPMENT, HELD_OUT, Run, Settings
from trainers import ROOT, train

HARM = 1.05
NOISE = 1.01


class Clinic:
    def __init__(self, text: Path, folder: Path) -> None:
        self.text, self.folder = text, folder
        self.tally: Counter[str] = Counter()

    def trained(self, settings: Settings) -> tuple[Path, float]:
        """The run directory and the validation loss, which are kept for the next call."""
        run = self.folder / hashlib.sha256(json.dumps(settings, sort_keys=True).encode()).hexdigest()[:12]
        result = run.with_suffix(".loss")
        if not result.exists():
            result.write_text(str(train(settings, self.text, run)))
        return run, float(result.read_text())

    def examine(self, case: Run) -> None:
        run, loss = self.trained(case.settings)
        findings = findings_of(run)
        ids = [finding["id"] for finding in findings]
        outcome = f"{loss:.3f}"
        if case.cause is None:
            verdict = "false alarm" if findings else "healthy"
        else:
            stop = {key: value for key, value in case.mistake.items() if key == "stop_after"}
            twin = self.trained(case.healthy | stop)[1]
            outcome += f" for {twin:.3f}"
            named = bool(ids) and ids[0] in CAUSES[case.cause]
            verdict = "harmless" if loss < HARM * twin else "named" if named else "missed"
        if advice := advised_settings(findings):
            after = self.trained(case.settings | advice)[1]
            outcome += f", and {after:.3f} with {advice}"
            self.tally["advice that harmed" if after > NOISE * loss else "advice that did no harm"] += 1
        self.tally[verdict] += 1
        print(
            f"{verdict:11} {run.name} {case.cause or ''} {case.settings}\n{'':11} {ids} {outcome}", flush=True
        )


def findings_of(run: Path) -> list[dict[str, Any]]:
    done = subprocess.run([ROOT / "build/bin/fp8opt", "doctor", run, "--json"], capture_output=True)
    return json.loads(done.stdout)["findings"]


def advised_settings(findings: list[dict[str, Any]]) -> Settings:
    """Every "KEY to VALUE", where an earlier finding wins."""
    advice = " ".join(finding["try"] for finding in reversed(findings))
    pairs = re.findall(r"\b([a-z]+[._][a-z_.]+) to (true|\d+(?:\.\d+)?(?:e[-+]\d+)?)", advice)
    return {key: json.loads(value) for key, value in pairs}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, help="about a megabyte, such as Tiny Shakespeare")
    parser.add_argument("folder", type=Path, help="keeps the runs, in some gigabytes")
    parser.add_argument("--held-out", action="store_true", help="score those, and not the development runs")
    arguments = parser.parse_args()
    arguments.folder.mkdir(parents=True, exist_ok=True)
    clinic = Clinic(arguments.text, arguments.folder)
    for case in HELD_OUT if arguments.held_out else DEVELOPMENT:
        clinic.examine(case)
    tally = clinic.tally
    print(dict(tally))
    return int(
        bool(tally["false alarm"] or tally["advice that harmed"] or tally["named"] < 4 * tally["missed"])
    )


if __name__ == "__main__":
    sys.exit(main())
