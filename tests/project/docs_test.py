#!/usr/bin/env python3
"""Checks the docs' links, commands and settings, and the examples for checkpoints.

FP8OPT names the built command.
"""

import importlib.util
import os
import re
import runpy
import shlex
import subprocess
import tempfile
import unittest
from pathlib import Path

from docs_code import PAGES, ROOT, blocks


def fp8opt(*arguments):
    command = [os.environ["FP8OPT"], *map(str, arguments)]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert result.returncode == 0, f"{command}: {result.stderr}"
    return result.stdout


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def example(name):
    return runpy.run_path(ROOT / "examples/python" / name)


class Docs(unittest.TestCase):
    def setUp(self):
        folder = tempfile.TemporaryDirectory()
        self.addCleanup(folder.cleanup)
        self.scratch = Path(folder.name)

    def test_links_and_paths_exist(self):
        for page in PAGES:
            text = page.read_text()
            for path, anchor in re.findall(r"(?<!\[)\]\((?!https:)([^)#]*)#?([^)]*)\)", text):
                target = page.parent / path if path else page
                self.assertTrue(target.exists(), f"{page}: {path}")
                self.assertTrue(not anchor or anchor in anchors(target), f"{page}: {path}#{anchor}")
            for path in re.findall(r"(?<![\w/])(?:tools|tests|examples)/[\w/.*-]*[\w/]", text):
                self.assertTrue(any(ROOT.glob(path.rstrip("/"))), f"{page}: {path}")

    def test_commands_have_the_flags_that_are_shown(self):
        lines = [
            line for _, _, code in blocks("sh") for line in re.findall(r"(?<![\w-])fp8opt [a-z].*", code)
        ]
        self.assertTrue(lines)
        for line in lines:
            _, command, *words = shlex.split(line, comments=True)
            offered = re.findall(r"--[\w-]+", fp8opt(command, "--help"))
            for flag in (word for word in words if word.startswith("--")):
                self.assertIn(flag, offered, line)

    def test_settings_resolve(self):
        self.assertTrue(blocks("json"))
        for _, _, code in blocks("json"):
            (self.scratch / "settings.json").write_text(f"{{{code}}}")
            fp8opt("config", self.scratch / "settings.json")

    @unittest.skipUnless(importlib.util.find_spec("torch"), "needs PyTorch")
    def test_the_reader_agrees_with_export(self):
        docs = example("read_checkpoint.py")
        for state in "lean", "compact":
            fixture = ROOT / "tests/data" / f"checkpoint-v2-{state}"
            fp8opt("export", fixture, self.scratch / state)
            with docs["safe_open"](self.scratch / state, "pt") as exported:
                for name in "bf16", "f16", "e4m3":
                    for role, suffix in enumerate(("", "/m", "/v")):
                        expected = exported.get_tensor(name + suffix)
                        self.assertTrue(docs["read"](fixture, name, role).equal(expected), name + suffix)

    @unittest.skipUnless(importlib.util.find_spec("torch"), "needs PyTorch")
    def test_adamw_travels_through_a_checkpoint(self):
        import torch

        docs = example("read_checkpoint.py") | example("adamw_file.py")

        def start(seed):
            torch.manual_seed(seed)
            model = torch.nn.Linear(80, 64)
            return model, torch.optim.AdamW(model.parameters())

        def step(model, optimizer):
            optimizer.zero_grad()
            model(torch.linspace(-1, 1, 80)).square().sum().backward()
            optimizer.step()

        first, second = start(0), start(1)
        step(*first)
        docs["write_adamw"](*first, self.scratch / "in.safetensors")
        settings = self.scratch / "settings.json"
        settings.write_text('{"optimizer": {"type": "AdamW"}}')
        fp8opt("import", self.scratch / "in.safetensors", self.scratch / "fp32", "--config", settings)
        fp8opt("convert", self.scratch / "fp32", self.scratch / "lean", "--state", "lean")
        for state, bound in ("fp32", 0), ("lean", 1 / 8):
            for role, slot in enumerate(("exp_avg", "exp_avg_sq"), 1):
                expected = first[1].state[first[0].weight][slot]
                error = docs["read"](self.scratch / state, "weight", role) - expected
                self.assertLessEqual(error.norm(), bound * expected.norm())

        fp8opt("export", self.scratch / "fp32", self.scratch / "out.safetensors")
        docs["read_adamw"](*second, self.scratch / "out.safetensors")
        step(*first)
        step(*second)
        self.assertTrue(torch.equal(first[0].weight, second[0].weight))


if __name__ == "__main__":
    unittest.main()
