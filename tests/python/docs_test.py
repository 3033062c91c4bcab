import os
import re
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import transformers
from fp8opt.torch import AdamW
from frameworks_test import STEPS, gpt, with_trainer
from support import end_rank, run_ranks

ROOT = Path(__file__).resolve().parents[2]


def python_in(page):
    return re.findall(r"^```python\n(.*?)^```", (ROOT / page).read_text(), re.MULTILINE | re.DOTALL)


@pytest.mark.parametrize("page", ["README.md", "docs/pytorch.md"])
def test_the_manuals_python_trains(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)
    model = torch.nn.Linear(64, 64)
    before = model.weight.detach().bfloat16().float()
    names = {
        "torch": torch,
        "transformers": transformers,
        "model": model,
        "batches": torch.randn(3, 2, 64).bfloat16(),
    }
    for code in python_in(page):
        exec(code, names)
    assert 0 < (model.weight.float() - before).norm() < 0.1 * before.norm()


def train_with_the_callback(folder):
    def callback_for(optimizer):
        names = {"transformers": transformers, "optimizer": optimizer}
        exec(next(code for code in python_in("docs/pytorch.md") if "class Consolidate" in code), names)
        return names["Consolidate"]()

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
