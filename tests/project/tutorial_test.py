#!/usr/bin/env python3
"""Follows the tutorial and the README in an empty folder. FP8OPT_BUILD names the build to install."""

import os
import re
import subprocess
import tempfile
import unittest
from pathlib import Path

from docs_code import ROOT


def listings(page):
    return re.findall(r"^```(\w+)\n(.*?)^```", (ROOT / page).read_text(), re.MULTILINE | re.DOTALL)


def edited(program, listing):
    lines = listing.splitlines()
    old = [line[1:] for line in lines if line[0] != "+"]
    new = "".join(line[1:] + "\n" for line in lines if line[0] != "-")
    pattern = "".join("(?:.*\n)*?" if line.strip() == "..." else re.escape(line) + "\n" for line in old)
    result, count = re.subn("^" + pattern, lambda _: new, program, flags=re.MULTILINE)
    assert count == 1, f"this listing fits {count} places:\n{listing}"
    return result


def losses(output):
    return {
        int(step): float(loss) for step, loss in re.findall(r"^step (\d+), loss (.*)", output, re.MULTILINE)
    }


class Tutorial(unittest.TestCase):
    def setUp(self):
        folder = tempfile.TemporaryDirectory()
        self.addCleanup(folder.cleanup)
        self.home = Path(folder.name)
        self.source = self.home / "train.cpp"
        self.definitions = ""
        self.shell('cmake --install "$FP8OPT_BUILD" --prefix ~/.local')
        first = next(code for language, code in listings("docs/tutorial.md") if language == "sh")
        self.definitions = first[: first.index("build && ")]

    def shell(self, commands):
        result = subprocess.run(
            ["bash", "-c", f"set -e\n{self.definitions}{commands}"],
            cwd=self.home,
            env=os.environ | {"HOME": str(self.home)},
            capture_output=True,
            text=True,
            check=False,
        )
        self.assertEqual(result.returncode, 0, commands + result.stdout + result.stderr)
        return result.stdout

    def test_each_step_does_what_the_page_says(self):
        outputs = []
        for language, code in listings("docs/tutorial.md"):
            if language == "sh":
                outputs.append(self.shell(code))
            else:
                self.source.write_text(code if language == "cpp" else edited(self.source.read_text(), code))
        plain, wrapped, scaled, resumed, fp8 = map(losses, outputs[:-1])
        self.assertEqual(list(plain), [100, 200, 300])
        for run in wrapped, scaled, fp8:
            self.assertLess(run[300], 0.01)  # the first weights cost 1
        self.assertAlmostEqual(wrapped[100] / plain[100], 1, delta=0.05)
        self.assertEqual(resumed, scaled)
        self.assertIn("e4m3", outputs[-1])
        self.assertRegex(outputs[-1], r"skipped steps +[1-9]")

    def test_the_readmes_loop_finds_the_minimum(self):
        self.source.write_text(dict(listings("README.md"))["cpp"])
        self.assertEqual(self.shell("build && ./train").split()[-1], "0.50")


if __name__ == "__main__":
    unittest.main()
