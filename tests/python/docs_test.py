import os
import re
import runpy
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from fp8opt.torch import AdamW
from frameworks_test import STEPS, gpt, with_trainer
from support import end_rank, run_ranks

ROOT = Path(__file__).resolve().parents[2]


def python_in(page):
    return re.findall(r"^```python\n(.*?)^```", (ROOT / page).read_text(), re.MULTILINE | re.DOTALL)


@pytest.mark.parametrize("page", ["README.md", "docs/python.md"])
def test_the_manuals_python_runs_as_it_stands_and_trains(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)
    names = {}
    for code in python_in(page):
        exec(code, names)
    assert names["loss"] < 0.5  # an output of zero would cost 1


def train_with_the_callback(folder):
    callback_for = runpy.run_path(ROOT / "examples/python/consolidate.py")["Consolidate"]

    def train(name, resume=None, **arguments):
        return with_trainer(folder / name, gpt(torch.bfloat16), AdamW, arguments, resume, callback_for)

    dist.init_process_group("gloo", (folder / "store").as_uri(), world_size=2, rank=int(os.environ["RANK"]))
    replicated = train("replicated")
    assert torch.equal(train("sharded", process_group=dist.group.WORLD), replicated)
    halfway = str(folder / f"sharded/checkpoint-{STEPS // 2}")
    assert torch.equal(train("resumed", halfway, process_group=dist.group.WORLD), replicated)
    end_rank()


def test_the_callback_lets_the_trainer_save_and_resume_sharded_state(tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert run_ranks(2, __file__, tmp_path) == [0, 0]


if __name__ == "__main__":
    train_with_the_callback(Path(sys.argv[1]))
