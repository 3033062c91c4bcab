#!/usr/bin/env python3
"""Packs the GPU kit from the build in FP8OPT_BUILD, and uses it as someone on a GPU's host would."""

import os
import re
import subprocess
import sys
import tempfile
import time
import unittest
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]


class Kit(unittest.TestCase):
    pack_options = ()

    @classmethod
    def setUpClass(cls):
        folder = tempfile.TemporaryDirectory()
        cls.addClassCleanup(folder.cleanup)
        cls.folder = Path(folder.name)
        pack = [sys.executable, ROOT / "tools/dev/gpu_kit/pack.py", "--no-build", *cls.pack_options]
        subprocess.run([*pack, os.environ["FP8OPT_BUILD"], cls.folder / "packed"], check=True)
        cls.kit = (cls.folder / "packed").rename(cls.folder / "moved kit")

    def run_kit(self, *arguments, status, **variables):
        """Returns each stage's line of the summary."""
        variables = {"BENCH_OPTIONS": "--size 15 --rounds 1", "OMP_NUM_THREADS": "1", **variables}
        command = [self.kit / "run.sh", "--logs", "my logs", *arguments]
        result = subprocess.run(
            command, cwd=self.folder, env=os.environ | variables, capture_output=True, text=True, check=False
        )
        self.output = result.stdout + result.stderr
        self.assertEqual(result.returncode, status, self.output)
        _, found, summary = result.stdout.partition("== Summary\n")
        if found:
            self.assertEqual(summary, self.log("summary"))
        return dict(line.split(maxsplit=1) for line in summary.splitlines())

    def log(self, stage):
        return (self.folder / "my logs" / f"{stage}.log").read_text()

    def edit(self, name, old, new):
        source = self.kit / "src" / name
        text = source.read_text()
        self.assertIn(old, text)
        source.write_text(text.replace(old, new))
        self.addCleanup(source.write_text, text)

    def compiled(self):
        return re.findall(r"Building \w+ object \S*/(\w+[.]cu)[.]o", self.log("build"))


class Emulated(Kit):
    pack_options = ("--emulated",)

    def add_stage(self, name, script):
        (self.kit / "stages" / f"{name}.sh").write_text(f'source "$KIT/common.sh"\n{script}\n')

    def test_stages_pass_and_those_not_chosen_say_so(self):
        summary = self.run_kit("smoke", "ranks", "nccl", status=0, RANKS="2", GTEST_FILTER="*Collectives*")
        for stage in "build", "smoke", "ranks", "nccl":
            self.assertRegex(summary[stage], "^passed")
        self.assertRegex(summary["ranks"], r" [1-9]\d* passed, 0 failed")
        self.assertEqual(summary["suites"].strip(), "not chosen")
        self.assertEqual(self.compiled(), [])

    def test_every_case_is_checked_and_a_missing_part_is_no_pass(self):
        summary = self.run_kit("timings", "sweep", status=3, CUDA_VISIBLE_DEVICES="")
        self.assertRegex(self.log("timings"), r"\n(\d\d) of \1 cases ran with the CPU's bits")
        for stage in "timings", "sweep":
            self.assertRegex(summary[stage], "^LEFT OUT")
        for stage in "libtorch", "python":
            self.assertRegex(self.run_kit(stage, status=3, PYTHON="false")[stage], "^LEFT OUT")

    def test_a_hang_and_a_failure_cost_only_their_own_stage(self):
        self.add_stage(
            "hangs", f"(trap '' TERM; sleep 3; touch '{self.folder}/survivor') &\necho stuck\nsleep 600"
        )
        self.add_stage("fails", "echo 'the cause'; exit 1")
        self.add_stage("absent", "need_command no-such-tool")
        self.add_stage("fine", "echo done")
        summary = self.run_kit("--limit", "1", "hangs", "fails", "absent", "fine", status=1)
        self.assertRegex(summary["hangs"], "^TIMED OUT .* stuck$")
        self.assertRegex(summary["fails"], "^FAILED .* the cause$")
        self.assertRegex(summary["absent"], "^LEFT OUT .* no-such-tool")
        self.assertRegex(summary["fine"], "^passed")
        self.assertEqual(self.log("fails"), "the cause\n")
        time.sleep(3)
        self.assertFalse((self.folder / "survivor").exists())

    def test_a_suite_that_crashes_or_runs_nothing_fails(self):
        self.assertRegex(self.run_kit("ranks", status=1, GTEST_FILTER="NoSuchTest")["ranks"], "^FAILED")
        program = 'echo "[       OK ] A.B"; [ $GTEST_SHARD_INDEX = 2 ] && kill -SEGV $$; sleep 0.5'
        self.add_stage("crashes", f"run_tests 4 sh -c '{program}'")
        self.assertRegex(self.run_kit("crashes", status=1)["crashes"], "^FAILED .* 1 of 4 processes failed")

    def test_the_summary_comes_when_the_time_is_up_or_the_run_is_interrupted(self):
        self.add_stage("slow", "sleep 600")
        self.add_stage("interrupts", "kill $(cut -d' ' -f4 /proc/$PPID/stat); sleep 600")
        self.run_kit("smoke", status=0)  # the build should not use up the time
        summary = self.run_kit("--total", "5", "slow", "smoke", status=1)
        self.assertRegex(summary["smoke"], "^NOT RUN .* used up")
        summary = self.run_kit("interrupts", "smoke", status=1)
        self.assertRegex(summary["interrupts"], "^FAILED")
        self.assertRegex(summary["smoke"], "^NOT RUN .* interrupted")

    def test_tools_that_check_nothing_fail(self):
        tools = self.folder / "tools"
        tools.mkdir()
        for name, script in ("ncu", "exit 0"), ("compute-sanitizer", 'shift 4; exec "$@" --gtest_list_tests'):
            (tools / name).write_text(f"#!/bin/sh\n{script}\n")
            (tools / name).chmod(0o755)
        summary = self.run_kit("profile", "sanitizers", status=1, PATH=f"{tools}:{os.environ['PATH']}")
        self.assertRegex(summary["profile"], "^FAILED .* did not profile")
        self.assertRegex(summary["sanitizers"], "^FAILED")
        patterns = re.findall(r"filter='(.*)'", (self.kit / "stages/sanitizers.sh").read_text())[0]
        for word in re.findall(r"\w+", patterns):
            self.assertIn(word, self.log("sanitizers"))

    def test_an_edit_is_compiled_and_its_wrong_bits_are_found(self):
        self.edit("optimizer/cuda/measure.cu", "plan.counts(parameter)", "!plan.counts(parameter)")
        self.assertRegex(self.run_kit("smoke", status=1)["smoke"], "^FAILED")
        self.assertEqual(self.compiled(), ["measure.cu"])
        self.assertIn("WRONG norm", self.log("smoke"))

    def test_a_sweep_outlives_a_variant_that_does_not_compile(self):
        variants = "CHUNK=100 CHUNK=2048,ELEMENTS=8,PIECE=4,PREFETCH=1"
        summary = self.run_kit("sweep", status=1, VARIANTS=variants, CASES="state/lean/* misaligned/bf16")
        self.assertRegex(summary["sweep"], "of 3 variants, these failed: CHUNK=100$")
        self.assertEqual(self.log("sweep").count("3 of 3 cases ran with the CPU's bits"), 2)
        self.assertRegex(self.log("sweep"), r"\nmisaligned/bf16 +[\d.]+ +[\d.]+\n")

    def test_mistakes_are_refused_by_name(self):
        for arguments, variables, word in (
            (["smok"], {}, "'smok'"),
            (["--limit", "1m"], {}, "'1m'"),
            (["sweep"], {"VARIANTS": "CHUNKS=1"}, "'CHUNKS=1'"),
            (["sweep"], {"VARIANTS": "CHUNK"}, "'CHUNK'"),
        ):
            self.run_kit(*arguments, status=2, **variables)
            self.assertIn(word, self.output)


class Nvcc(Kit):
    def test_an_edit_is_compiled_and_linked_before_the_gpu_is_missed(self):
        self.edit("optimizer/cuda/measure.cu", "clearing the gradient norm", "clearing the edited norm")
        summary = self.run_kit(status=2, CUDA_VISIBLE_DEVICES="")
        self.assertRegex(summary.pop("build"), "^passed")
        self.assertEqual(self.compiled(), ["measure.cu"])
        self.assertTrue(b"the edited norm" in (self.kit / "build/bin/gpu_tests").read_bytes())
        self.assertIn("suites", summary)
        for line in summary.values():
            self.assertRegex(line, "^NOT RUN .* no GPU")


if __name__ == "__main__":
    unittest.main()
